import type { HttpApiEndpoint } from "@effect/platform/HttpApiEndpoint"
import * as HttpApiMiddleware from "@effect/platform/HttpApiMiddleware"
import * as HttpApiSchema from "@effect/platform/HttpApiSchema"
import * as OpenApi from "@effect/platform/OpenApi"
import * as Context from "effect/Context"
import { identity } from "effect/Function"
import * as Predicate from "effect/Predicate"
import * as Schema from "effect/Schema"
import { kinds, problemJson, type Reason, toBody, typePrefix } from "../problems.js"
import { isTransient, keyHeader, maxKeyLength } from "../rules.js"
import { Problem } from "./Problem.js"

const reasons = Object.keys(kinds) as Array<Reason>

// By its tag, as the Problem may come from another installed copy of this package.
const ProblemFromSelf = Schema.declare((value): value is Problem => Predicate.isTagged(value, "IdempotencyProblem"), {
  identifier: "IdempotencyProblem"
})

// HttpApi takes an error's status from its Schema, so each status has its own.
const schemaFor = (status: number): Schema.Schema<Problem, unknown> => {
  const own = reasons.filter((reason) => kinds[reason].status === status)
  const description = own.map((reason) => kinds[reason].title).join("; ")
  const body = Schema.Struct({
    type: Schema.Literal(...own.map((reason) => typePrefix + reason)),
    title: Schema.String,
    status: Schema.Literal(status),
    detail: Schema.String
  }).annotations({ identifier: `IdempotencyProblem${status}` })
  return Schema.transform(body, ProblemFromSelf, {
    decode: ({ detail, type }) => new Problem({ reason: type.slice(typePrefix.length) as Reason, detail }),
    encode: toBody
  })
    .annotations(HttpApiSchema.annotations({ status, description }))
    .pipe(HttpApiSchema.withEncoding({ kind: "Json", contentType: problemJson })) as Schema.Schema<Problem, unknown>
}

const statuses = [...new Set(reasons.map((reason) => kinds[reason].status))]
const problems: Schema.Schema<Problem, unknown> = Schema.Union(...statuses.map(schemaFor))

/** What a group's Layer still needs if it has an `idempotent` endpoint, and its handlers skipped `guardHandlers`. */
export class NeedsGuardHandlers extends HttpApiMiddleware.Tag<NeedsGuardHandlers>()(
  "effect-idempotency/NeedsGuardHandlers (pipe the group's handlers through HttpTier.guardHandlers)"
) {}

export class KeyRequired extends Context.Tag("effect-idempotency/KeyRequired")<KeyRequired, boolean>() {}

/** How an endpoint takes its key. */
export interface EndpointOptions {
  /** Whether a request must have a key. Default false. */
  readonly required?: boolean | undefined
}

/** An endpoint that can also fail with a `Problem`, and whose handler also needs `Needs`. */
export type WithKey<Endpoint, Needs> = Endpoint extends HttpApiEndpoint.Any
  ? HttpApiEndpoint.AddContext<HttpApiEndpoint.AddError<Endpoint, Problem, never>, Needs>
  : never

/** A function for an endpoint's `pipe`. Make it the last: a later `OpenApi.Transform` would replace its own. */
export type Declare<Needs> = <Endpoint extends HttpApiEndpoint.Any>(endpoint: Endpoint) => WithKey<Endpoint, Needs>

interface Operation {
  readonly parameters: ReadonlyArray<{ readonly name: string; readonly in: string }>
  readonly responses: Record<string, { readonly content?: Record<string, unknown> }>
}

const document = (operation: Operation, required: boolean, replays: boolean): Operation => {
  const responses = Object.entries(operation.responses).map(([code, response]) => {
    const status = Number(code)
    const retryAfter = { description: "Seconds to wait before a retry with the same key", schema: { type: "integer" } }
    const replayed = { description: "Set on a replay", schema: { type: "string", enum: ["true"] } }
    const headers = {
      ...((status === 409 || status === 503) && { "Retry-After": retryAfter }),
      ...(replays && !isTransient(status) && { "Idempotent-Replayed": replayed })
    }
    // The platform files errors that share a status under one media type.
    const shared = statuses.includes(status as never) ? Object.values(response.content ?? {})[0] : undefined
    const content = shared === undefined ? undefined : { content: { ...response.content, [problemJson]: shared } }
    return [code, { ...response, ...content, ...(Object.keys(headers).length > 0 && { headers }) }] as const
  })
  const others = operation.parameters.filter((each) => each.in !== "header" || each.name.toLowerCase() !== keyHeader)
  const description = "Unique to one logical request, and the same in each of its retries. Quoted or bare."
  const schema = { type: "string", minLength: 1, maxLength: maxKeyLength }
  const parameters = [...others, { name: "Idempotency-Key", in: "header", required, description, schema }]
  return { ...operation, parameters, responses: Object.fromEntries(responses) }
}

const declare =
  <Needs>(required: boolean, replays: boolean): Declare<Needs> =>
  (given) => {
    const endpoint = given as unknown as HttpApiEndpoint.AnyWithProps
    const earlier = Context.getOrElse(endpoint.annotations, OpenApi.Transform, () => identity<object>)
    const declared = endpoint
      .addError(problems)
      .annotate(KeyRequired, required)
      .annotate(OpenApi.Transform, (operation) => document(earlier(operation) as Operation, required, replays))
    return (replays ? declared.middleware(NeedsGuardHandlers) : declared) as never
  }

/**
 * Declares an `HttpApi` endpoint whose responses are replayed. The header and the problems appear in the OpenAPI
 * document. Its group does not compile, or start, without `guardHandlers`. A derived client gives its own key with `withKey`.
 *
 * @example
 * HttpApiEndpoint.post("pay", "/payments").setPayload(Payment).pipe(HttpTier.idempotent({ required: true }))
 */
export const idempotent = (options: EndpointOptions = {}): Declare<NeedsGuardHandlers> =>
  declare(options.required === true, true)

/**
 * Declares the header and the problems without replaying responses, for a handler that calls a command guarded by
 * `requestKey`. Here `required` is only what the document says: `requiredRequestKey` enforces it.
 */
export const acceptsKey = (options: EndpointOptions = {}): Declare<never> => declare(options.required === true, false)
