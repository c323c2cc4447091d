import * as Duration from "effect/Duration"
import * as Option from "effect/Option"
import { inspect } from "node:util"

/**
 * A `Duration`, or a string such as `"5 minutes"`. A bare number is refused: 300 would mean milliseconds.
 * Fractions of a millisecond round up.
 */
export type DurationInput = Duration.Duration | `${number} ${Duration.Unit}`

/** Which edge values make sense for an option. */
export interface Allowed {
  readonly zero?: boolean
  readonly infinite?: boolean
}

// Every store can add this to its clock; anything longer is as good as infinite.
const longest = Duration.toMillis("36500 days")

const parse = (input: unknown): Option.Option<Duration.Duration> => {
  if (Duration.isDuration(input)) return Option.some(input)
  if (typeof input !== "string") return Option.none()
  const text = input.trim().toLowerCase()
  // Effect would read a negative duration as zero.
  return text.startsWith("-") ? Option.none() : Duration.decodeUnknown(text)
}

/** Reads a duration option as whole milliseconds, or throws an error that names the option. */
export const toMillis = (option: string, input: DurationInput, allowed: Allowed = {}): number => {
  const duration = parse(input)
  if (Option.isNone(duration)) {
    throw new TypeError(`${option} must be a Duration or a string such as "5 minutes", not ${describe(input)}`)
  }
  const millis = Math.ceil(Duration.toMillis(duration.value))
  if (millis === 0 && !allowed.zero) throw new RangeError(`${option} must be longer than zero`)
  if (millis <= longest) return millis
  if (allowed.infinite) return Infinity
  throw new RangeError(`${option} must be finite, and at most 100 years`)
}

/** Reads an option that counts something, or throws an error that names the option. */
export const toCount = (option: string, input: number): number => {
  if (Number.isSafeInteger(input) && input > 0) return input
  throw new RangeError(`${option} must be a whole number above zero, not ${describe(input)}`)
}

const describe = (input: unknown): string =>
  typeof input === "string" ? JSON.stringify(input) : inspect(input, { depth: 0 })
