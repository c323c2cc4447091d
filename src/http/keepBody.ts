import { MaxBodySize } from "@effect/platform/HttpIncomingMessage"
import { RequestError } from "@effect/platform/HttpServerError"
import type { HttpServerRequest } from "@effect/platform/HttpServerRequest"
import * as Multipart from "@effect/platform/Multipart"
import * as Context from "effect/Context"
import * as Effect from "effect/Effect"
import * as Option from "effect/Option"
import * as Stream from "effect/Stream"
import { Readable } from "node:stream"
import { partsOf } from "./multipart.js"

const kept = Symbol.for("effect-idempotency/body")

interface Kept {
  readonly bytes: Buffer
  multipart: HttpServerRequest["multipart"] | undefined
}

type Rereadable = HttpServerRequest & { [kept]: Kept }

// A limit that a route sets for itself still holds.
const read = <A>(request: Rereadable, convert: (bytes: Buffer) => A): Effect.Effect<A, RequestError> =>
  Effect.withFiberRuntime((fiber) => {
    const { bytes } = request[kept]
    const limit = Context.get(fiber.currentContext, MaxBodySize)
    return Option.isSome(limit) && bytes.length > limit.value
      ? Effect.fail(new RequestError({ request, reason: "Decode", description: "The body exceeds MaxBodySize" }))
      : Effect.succeed(convert(bytes))
  })

const nodeText = (bytes: Buffer): string => bytes.toString()
const webText = (bytes: Buffer): string => new TextDecoder().decode(bytes)

// The platform derives `json` and `urlParamsBody` from `text`.
const readers: ThisType<Rereadable> & Partial<HttpServerRequest> = {
  get text() {
    return read(this, this.source instanceof Readable ? nodeText : webText)
  },
  get arrayBuffer() {
    return read(this, (bytes) => new Uint8Array(bytes).buffer)
  },
  get stream() {
    return Stream.sync(() => Buffer.from(this[kept].bytes))
  },
  get multipartStream() {
    return partsOf(this[kept].bytes, this.headers["content-type"])
  },
  get multipart() {
    return (this[kept].multipart ??= Effect.runSync(Effect.cached(Multipart.toPersisted(this.multipartStream))))
  }
}

const subclasses = new WeakMap<object, object>()

const subclassOf = (base: HttpServerRequest): object => {
  const modify = function (this: Rereadable, options: Parameters<HttpServerRequest["modify"]>[0]): HttpServerRequest {
    const copy = base.modify.call(this, options)
    keepBody(copy, this[kept].bytes)
    return copy
  }
  const subclass: object = Object.create(base, {
    ...Object.getOwnPropertyDescriptors(readers),
    modify: { value: modify }
  })
  subclasses.set(base, subclass)
  return subclass
}

/**
 * Lets a request whose body has been read be read again, in every way and any number of times. It changes the request in
 * place: outer middleware holds the same object, and the server keeps its socket in fields that a wrapper would lack.
 */
export const keepBody = (request: HttpServerRequest, bytes: Buffer): void => {
  if (kept in request) return
  const base: HttpServerRequest = Object.getPrototypeOf(request)
  const rereadable: Rereadable = Object.setPrototypeOf(request, subclasses.get(base) ?? subclassOf(base))
  rereadable[kept] = { bytes, multipart: undefined }
}

export const keptBody = (request: HttpServerRequest): Buffer | undefined =>
  (request as Partial<Rereadable>)[kept]?.bytes
