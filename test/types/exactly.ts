import type { Effect } from "effect"

// Each way round, and never through `any`, which would pass both.
type Same<A, B> = 0 extends 1 & A ? false : [A] extends [B] ? ([B] extends [A] ? true : false) : false

type Mismatch<Part extends string, Actual, Expected> =
  Same<Actual, Expected> extends true ? never : { part: Part; actual: Actual; expected: Expected }

type Proof<Mismatches> = [Mismatches] extends [never] ? [] : [mismatch: Mismatches]

/** `typeOf(value).is<T>()` compiles only if the value's type is exactly `T`. */
export declare const typeOf: <Actual>(value: Actual) => {
  is: <Expected>(...proof: Proof<Mismatch<"type", Actual, Expected>>) => void
}

/** `effect(value).is<A, E, R>()` compiles only if those are exactly its result, error and requirement types. */
export declare const effect: <A, E, R>(
  value: Effect.Effect<A, E, R>
) => {
  is: <A2, E2, R2>(
    ...proof: Proof<Mismatch<"result", A, A2> | Mismatch<"error", E, E2> | Mismatch<"requirements", R, R2>>
  ) => void
}
