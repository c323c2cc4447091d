import * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"
import { hasProperty } from "effect/Predicate"

const runRequestsHere = <A, E>(effect: Effect.Effect<A, E>): Effect.Effect<A, E> =>
  Effect.flatMap(Effect.step(effect), (step) => {
    if (Exit.isExit(step)) return step
    const requests = Effect.forkDaemon(Effect.runRequestBlock(step.effect_instruction_i0))
    return Effect.zipRight(requests, runRequestsHere(step.effect_instruction_i1))
  })

/**
 * Keeps an Effect's requests, such as a `SqlResolver`'s, out of a batch around it. With `batching: true` the fiber that
 * collects the batch would run them, and their SQL would seem to come from outside the savepoint.
 */
export const unbatched = <A, E>(effect: Effect.Effect<A, E>): Effect.Effect<A, E> =>
  Effect.withFiberRuntime((fiber) => {
    // Effect has no public way to ask whether a batch is being collected.
    const isBatching = hasProperty(fiber, "_steps") && Array.isArray(fiber._steps) && fiber._steps.length > 0
    return isBatching ? runRequestsHere(effect) : effect
  })
