import * as FastCheck from "effect/FastCheck"
import { type DurationInput, toCount, toMillis } from "../core/options.js"
import type { StorageFault } from "./faults.js"

/** When a fault strikes a delivery's worker. If the handler ends before that step, it counts as reached, before the ack. */
export interface Moment {
  /** How many steps pass first. A step is the start or the end of a storage call or of a `recordEffect`. */
  readonly step: number
  /** The time from that step to the fault. Default: none. */
  readonly delay?: DurationInput | undefined
}

/** What can go wrong with one delivery. */
export type DeliveryFault =
  /** The handler ends, and the broker never hears of it. */
  | { readonly _tag: "LostAck" }
  /** The worker dies, with all that it is handling. No finalizer runs. */
  | ({ readonly _tag: "Crash" } & Moment)
  /** The worker stands still for `duration` while its messages are delivered again, and then carries on. */
  | ({ readonly _tag: "Freeze"; readonly duration: DurationInput } & Moment)
  /** This delivery's fiber is interrupted, as by a consumer's timeout. */
  | ({ readonly _tag: "Interrupt" } & Moment)
  /** The worker's Storage Layer closes under its handlers. */
  | ({ readonly _tag: "Shutdown" } & Moment)

/** One delivery that a schedule forces, whether or not the message has been acked. */
export interface Delivery {
  /** An index into the messages. */
  readonly message: number
  /** Which of the three workers gets it. Default 0. One that has died or shut down is replaced. */
  readonly worker?: number | undefined
  /** The time since the delivery before it. Default: none, so that the two run concurrently. */
  readonly after?: DurationInput | undefined
  /** What happens to the delivery or its worker. */
  readonly fault?: DeliveryFault | undefined
  /** What happens to the worker's next storage operations, in order. `undefined`, or `null` from JSON, lets one through. */
  readonly storageFaults?: ReadonlyArray<StorageFault | null | undefined> | undefined
}

/** Everything that goes wrong in one run. It is plain data, so a failure's schedule can be kept as a test. */
export interface Schedule {
  /** In order. Messages that it leaves out are delivered once, afterwards. */
  readonly deliveries: ReadonlyArray<Delivery>
  /** How long the way to storage takes, and the way back. Default: no time. */
  readonly latency?: DurationInput | undefined
}

/** The bounds of generated schedules. */
export interface ScheduleOptions {
  /** The longest pause, freeze or partition. Default 15 minutes, which outlasts the default claim. */
  readonly longest?: DurationInput | undefined
}

type Arbitrary<A> = FastCheck.Arbitrary<A>

/** How many workers get deliveries at one time. */
export const workers = 3

const grades = 40

// Spread over the orders of magnitude, and rounded, so that two events often fall on one instant.
const durations = (longest: number, skew: number): Arbitrary<DurationInput> =>
  FastCheck.integer({ min: 0, max: grades }).map(
    (grade) =>
      `${Math.min(longest, Math.round(Number((longest ** ((grade / grades) ** skew)).toPrecision(2))))} millis` as const
  )

/** Shrinks to `undefined`, which has this share of the values. */
const maybe = <A>(arbitrary: Arbitrary<A>, percentAbsent: number): Arbitrary<A | undefined> =>
  FastCheck.oneof(
    { withCrossShrink: true },
    { arbitrary: FastCheck.constant(undefined), weight: percentAbsent },
    { arbitrary, weight: 100 - percentAbsent }
  )

const longestOf = (options: ScheduleOptions): number => toMillis("longest", options.longest ?? "15 minutes")

/** A fast-check arbitrary of faults for `faultyStorage`. */
export const storageFaults = (options: ScheduleOptions = {}): Arbitrary<StorageFault> =>
  FastCheck.oneof(
    { arbitrary: FastCheck.record({ _tag: FastCheck.constantFrom(...instantFaults) }), weight: instantFaults.length },
    {
      arbitrary: FastCheck.record({
        _tag: FastCheck.constantFrom(...lastingFaults),
        duration: durations(longestOf(options), 0.5)
      }),
      weight: lastingFaults.length
    }
  )

const instantFaults = ["ErrorBefore", "ErrorAfter", "LostReply", "Locked"] as const
const lastingFaults = ["Delay", "SlowReply", "Resend", "Outage", "Partition"] as const

/**
 * A fast-check arbitrary of schedules for this many messages: duplicates, reordering, concurrent deliveries and every
 * fault. It shrinks towards fewer deliveries, fewer faults and shorter times.
 */
export const schedules = (messages: number, options: ScheduleOptions = {}): Arbitrary<Schedule> => {
  const longest = longestOf(options)
  const pause = durations(longest, 1)
  const moment = { step: FastCheck.nat(7), delay: maybe(pause, 60) }
  const fault: Arbitrary<DeliveryFault> = FastCheck.oneof(
    FastCheck.constant({ _tag: "LostAck" } as const),
    FastCheck.record({ _tag: FastCheck.constant("Crash" as const), ...moment }),
    FastCheck.record({ _tag: FastCheck.constant("Interrupt" as const), ...moment }),
    FastCheck.record({ _tag: FastCheck.constant("Shutdown" as const), ...moment }),
    FastCheck.record({ _tag: FastCheck.constant("Freeze" as const), duration: durations(longest, 0.3), ...moment })
  )
  const delivery = FastCheck.record({
    message: FastCheck.nat(toCount("The number of messages", messages) - 1),
    worker: FastCheck.nat(workers - 1),
    after: maybe(pause, 40),
    fault: maybe(fault, 50),
    storageFaults: maybe(FastCheck.array(maybe(storageFaults(options), 45), { minLength: 1, maxLength: 4 }), 55)
  })
  return FastCheck.record({
    deliveries: FastCheck.array(delivery, { maxLength: 4 + 2 * messages, size: "max" }),
    latency: maybe(FastCheck.constantFrom<Array<DurationInput>>("1 millis", "5 millis"), 25)
  })
}
