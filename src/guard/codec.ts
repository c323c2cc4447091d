import * as Cause from "effect/Cause"
import * as Chunk from "effect/Chunk"
import * as Either from "effect/Either"
import * as Option from "effect/Option"
import * as ParseResult from "effect/ParseResult"
import * as Predicate from "effect/Predicate"
import * as Schema from "effect/Schema"
import { isIdempotencyError } from "../core/Errors.js"
import { notJson } from "../core/json.js"
import type { AnySchema } from "./Options.js"

/** A Schema's parsers, built once: building them costs more than a whole guarded call. */
export interface Codec {
  readonly is: (value: unknown) => boolean
  readonly encode: (value: unknown) => Either.Either<unknown, unknown>
  readonly decode: (json: unknown) => Either.Either<unknown, unknown>
}

const codecs = new WeakMap<object, Codec>()

/** The codec of a Schema option, or throws an error that names the option. */
export const codecOf = (option: string, schema: AnySchema | undefined): Codec | undefined => {
  if (schema === undefined) return undefined
  let codec = codecs.get(schema)
  if (codec === undefined) {
    if (!Schema.isSchema(schema)) throw new TypeError(`${option} must be a Schema`)
    const typed = schema as Schema.Schema<unknown, unknown>
    codec = {
      is: Schema.is(typed),
      encode: ParseResult.encodeEither(typed),
      decode: ParseResult.decodeUnknownEither(typed)
    }
    codecs.set(schema, codec)
  }
  return codec
}

/** The JSON of a value, empty for `undefined`; or on the left, why it cannot be stored. */
export const toJson = (codec: Codec, value: unknown, maxBytes: number): Either.Either<string, string> => {
  try {
    const encoded = codec.encode(value)
    if (Either.isLeft(encoded)) return Either.left("it does not fit its Schema")
    if (encoded.right === undefined) return Either.right("")
    if (notJson(encoded.right) !== undefined) return Either.left("its Schema's encoding is not JSON")
    const json = JSON.stringify(encoded.right)
    const fits = json.length * 3 <= maxBytes || Buffer.byteLength(json) <= maxBytes
    return fits ? Either.right(json) : Either.left(`it is larger than maxResultBytes (${maxBytes})`)
  } catch {
    return Either.left("encoding it threw")
  }
}

/** The value that stored JSON stands for, if it fits the Schema. */
export const fromJson = (codec: Codec, json: unknown): Either.Either<unknown, unknown> => {
  try {
    return codec.decode(json)
  } catch (cause) {
    return Either.left(cause)
  }
}

/** The declared error that a handler ended with. A defect or a passing error beside it makes the run worth retrying. */
export const finalError = (codec: Codec | undefined, cause: Cause.Cause<unknown>): Option.Option<unknown> => {
  if (codec === undefined || Cause.isDie(cause)) return Option.none()
  const errors = Cause.failures(cause)
  return Chunk.every(errors, (error) => isFinal(codec, error)) ? Chunk.head(errors) : Option.none()
}

// However loose the Schema, an inner guard's error is never final, nor is the HTTP tier's `Problem`: it is about another
// key, and can pass, as when a deploy is rolled back. Nor is an error final that makes the Schema throw.
const isFinal = (codec: Codec, error: unknown): boolean => {
  try {
    return !isIdempotencyError(error) && !Predicate.isTagged(error, "IdempotencyProblem") && codec.is(error)
  } catch {
    return false
  }
}
