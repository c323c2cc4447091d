import { Duration, FastCheck as fc } from "effect"
import { type Delivery, type Schedule, schedules, storageFaults } from "effect-idempotency/testing"

export const tiers = ["withIdempotency", "withOutcome", "claim", "queue", "event", "command"] as const
export type Tier = (typeof tiers)[number]

/** How one run of a key's handler goes. */
export interface Script {
  readonly takes: number
  /** `huge` succeeds with a result too large to store. `hang` never ends by itself. */
  readonly ends: "succeed" | "fail" | "die" | "final" | "huge" | "hang"
  /** It ignores interruption while it works. */
  readonly stubborn: boolean
}

/** Milliseconds. */
export interface Limits {
  readonly claimTtl: number
  readonly retention: number
  readonly wait: number
  readonly grace: number
  readonly maxRun: number
  readonly timeout: number
}

export interface Scenario {
  readonly tier: Tier
  readonly limits: Limits
  /** The size of a batch, and how many may be under way. */
  readonly batching: { readonly size: number; readonly concurrency: number } | undefined
  /** Two messages with one id and different amounts reuse a key. */
  readonly messages: ReadonlyArray<{ readonly id: string; readonly amount: number }>
  /** For the handler runs, in the order in which they start. Later runs succeed at once. */
  readonly scripts: ReadonlyArray<Script>
  readonly schedule: Schedule
}

const longest = Duration.seconds(12)

const script = fc.record({
  takes: fc.constantFrom(0, 10, 10, 300, 1000, 2500, 7000),
  ends: fc.constantFrom<Array<Script["ends"]>>(
    "succeed",
    "succeed",
    "succeed",
    "succeed",
    "fail",
    "fail",
    "die",
    "final",
    "huge",
    "hang"
  ),
  stubborn: fc.constantFrom(false, false, false, false, true)
})

// Seconds where the defaults have minutes, so that faults and limits meet often. Each order of the limits occurs.
const limits = fc.record({
  claimTtl: fc.constantFrom(3000, 3000, 900, 9000),
  retention: fc.constantFrom(Infinity, Infinity, Infinity, 4000, 200),
  wait: fc.constantFrom(15, 0, 15, 0, 100, 1200),
  grace: fc.constantFrom(500, 0, 500, 4000),
  maxRun: fc.constantFrom(12_000, 12_000, 2000),
  timeout: fc.constantFrom(400, 400, 1500, 5000)
})

const seconds = (...values: Array<number>) => fc.constantFrom(...values.map((value) => `${value} seconds` as const))
const midRun = { step: fc.constantFrom(1, 2), delay: seconds(0, 0.005, 0.2) }

// Chance alone seldom strikes the worker that holds the key, and then brings a rival just as its claim lapses.
const struckHolder = fc.oneof(
  fc.record({
    storageFaults: fc.tuple(
      fc.constant(undefined),
      fc.record({ _tag: fc.constantFrom("Outage", "Partition", "Delay"), duration: seconds(1, 3.5, 5, 10) }),
      storageFaults({ longest })
    )
  }),
  fc.record({ fault: fc.record({ _tag: fc.constantFrom("Interrupt", "Shutdown"), ...midRun }) }),
  fc.record({ fault: fc.record({ _tag: fc.constant("Freeze"), duration: seconds(1, 3.5, 5, 10), ...midRun }) })
) as fc.Arbitrary<Partial<Delivery>>

const opening: fc.Arbitrary<Array<Delivery>> = fc.oneof(
  { withCrossShrink: true },
  fc.constant([]),
  fc.tuple(struckHolder, seconds(0.1, 1, 3.1)).map(([fault, after]) => [
    { message: 0, worker: 0, ...fault },
    { message: 0, worker: 1, after }
  ])
)

const one = { id: "a", amount: 1 }
const messageLists = [[one], [one, { id: "b", amount: 1 }], [one, { id: "a", amount: 2 }]]

export const scenarios: fc.Arbitrary<Scenario> = fc.oneof(
  ...messageLists.map((messages) =>
    fc.record({
      tier: fc.constantFrom(...tiers),
      limits,
      batching: fc.constantFrom(undefined, undefined, undefined, { size: 2, concurrency: 1 }),
      messages: fc.constant(messages),
      scripts: fc.array(script, { maxLength: 4 }),
      schedule: fc
        .tuple(opening, schedules(messages.length, { longest }))
        .map(([first, rest]) => ({ ...rest, deliveries: [...first, ...rest.deliveries] }))
    })
  )
)

export const scenarioOf = (seed: number): Scenario => fc.sample(scenarios, { seed, numRuns: 1, unbiased: true })[0]!
