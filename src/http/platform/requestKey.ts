import { clientAbortFiberId } from "@effect/platform/HttpServerError"
import { HttpServerRequest } from "@effect/platform/HttpServerRequest"
import * as Cause from "effect/Cause"
import * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"
import * as Fiber from "effect/Fiber"
import { globalValue } from "effect/GlobalValue"
import * as HashSet from "effect/HashSet"
import * as Predicate from "effect/Predicate"
import type { AmbientKey } from "../../tiers/Command.js"
import { keyHeader, parseKey } from "../rules.js"
import { Problem } from "./Problem.js"

interface Uses {
  running: number
  succeeded: boolean
}

// By the request's source, which a mounted router's copy of the request shares.
const requests = globalValue("effect-idempotency/requestKeys", () => new WeakMap<object, Map<string, Uses>>())

const usesOf = (request: HttpServerRequest, key: string): Uses => {
  const source = request.source as object
  const keys = requests.get(source) ?? new Map<string, Uses>()
  const uses = keys.get(key) ?? { running: 0, succeeded: false }
  requests.set(source, keys.set(key, uses))
  return uses
}

const usedTwice = (key: string): Effect.Effect<never> =>
  Effect.dieMessage(
    `One request used the key ${JSON.stringify(key)} twice, so its second command would pass for a retry of its first. Give each command its own name, or guard them as one`
  )

/** A client's hang-up does not interrupt the call. Any other interruption reaches the guard, and gets its `grace`. */
const outlastHangUp = <A, E, R>(call: Effect.Effect<A, E, R>): Effect.Effect<A, E, R> =>
  Effect.uninterruptibleMask((restore) =>
    Effect.flatMap(Effect.forkDaemon(Effect.exit(restore(call))), (fiber) =>
      Effect.onInterrupt(restore(Effect.flatten(Fiber.join(fiber))), (interruptors) =>
        HashSet.has(interruptors, clientAbortFiberId) ? Fiber.await(fiber) : Fiber.interrupt(fiber)
      )
    )
  )

// A call that failed or was interrupted has not used its key. Calls that overlap are judged once they end, because the
// earlier one may be an attempt that timed out and is still winding down.
const use: AmbientKey<never, HttpServerRequest>["use"] = (key, call) =>
  Effect.flatMap(HttpServerRequest, (request) => {
    const uses = usesOf(request, key)
    if (uses.succeeded) return usedTwice(key)
    const overlaps = uses.running++ > 0
    const leave = Effect.sync(() => uses.running--)
    return Effect.flatMap(Effect.exit(Effect.ensuring(outlastHangUp(call), leave)), (exit) => {
      const clashed = Exit.isFailure(exit) && Predicate.isTagged(Cause.squash(exit.cause), "KeyReused")
      if (uses.succeeded || (clashed && (overlaps || uses.running > 0))) return usedTwice(key)
      uses.succeeded = Exit.isSuccess(exit)
      return exit
    })
  })

const fromHeader = (required: boolean): AmbientKey<Problem, HttpServerRequest> => ({
  read: Effect.flatMap(HttpServerRequest, (request) => {
    const key = parseKey(request.headers[keyHeader], required)
    return typeof key === "object" ? Effect.fail(new Problem(key)) : Effect.succeed(key)
  }),
  use
})

/**
 * A command's `key`, taken from the request's `Idempotency-Key`. Without the header the command runs unguarded.
 * It works with or without response replay. One request that runs one command twice is a defect.
 *
 * @example
 * const pay = CommandTier.withIdempotency(charge, { name: "pay", principal: CurrentUser, key: HttpTier.requestKey })
 */
export const requestKey: AmbientKey<Problem, HttpServerRequest> = fromHeader(false)

/** `requestKey`, but a request without the header fails with a 400 `Problem`. */
export const requiredRequestKey: AmbientKey<Problem, HttpServerRequest> = fromHeader(true)
