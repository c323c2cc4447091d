import { Duration, Effect, Exit } from "effect"
import { Storage, withIdempotency } from "effect-idempotency"
import { expect, it } from "vitest"
import { repliesOf } from "../../src/testing/faults.js"
import { brokenStores } from "./brokenStores.js"
import { check } from "./explore.js"
import { type Guard, optionsOf, realGuard } from "./guards.js"
import type { RuleName } from "./rules.js"
import { scenarioOf } from "./scenario.js"
import type { Subject } from "./simulate.js"

const withOptions =
  (changes: object): Guard =>
  (work, call) =>
    withIdempotency(work, { ...optionsOf(call), ...changes })

type Send = (operation: Storage.Operation) => Effect.Effect<Storage.Reply, unknown>

/** The real guard, with a mistake between it and its worker's connection. Each call gets a Storage of its own. */
const rewired =
  (make: (send: Send) => Send): Guard =>
  (work, call) =>
    Effect.gen(function* () {
      const { backend, options } = yield* Storage.Storage
      const send = make((operation) => Effect.map(repliesOf(backend.execute([operation])), ([reply]) => reply!))
      const storage = yield* Storage.make({ ...backend, execute: (batch) => Effect.forEach(batch, send) }, options)
      return yield* Effect.provideService(realGuard(work, call), Storage.Storage, storage)
    }).pipe(Effect.scoped)

const accepted = Effect.succeed(Storage.Reply.accepted)

const brokenGuards: Array<[string, RuleName, Guard]> = [
  ["is not there", "a run starts under a live claim", (work) => work],
  [
    "never renews",
    "a live worker keeps its claim",
    rewired((send) => {
      const granted = new Set<string>()
      return (operation) =>
        operation._tag === "Claim" && granted.size === granted.add(operation.owner).size ? accepted : send(operation)
    })
  ],
  [
    "releases after a failed confirm",
    "completed work is confirmed, and never repeated while its claim stands",
    rewired(
      (send) => (operation) =>
        Effect.flatMap(send(operation), (reply) =>
          operation._tag === "Confirm" && reply._tag === "Failed"
            ? send({ ...operation, _tag: "Release" })
            : Effect.succeed(reply)
        )
    )
  ],
  [
    "returns before its confirm has landed",
    "all callers of a key see one result",
    rewired(
      (send) => (operation) =>
        operation._tag === "Confirm"
          ? Effect.zipRight(Effect.forkDaemon(Effect.ignore(send(operation))), accepted)
          : send(operation)
    )
  ],
  [
    "never releases",
    "nothing is left behind",
    rewired((send) => (operation) => (operation._tag === "Release" ? accepted : send(operation)))
  ],
  [
    "succeeds while the key is in flight",
    "every acked message was handled",
    (work, call) =>
      Effect.catchIf(
        realGuard(work, call),
        (error) => (error as { _tag?: string })._tag === "InFlight",
        () => Effect.succeed({ run: 0, padding: "" })
      )
  ],
  [
    "confirms a failed run",
    "completed work is confirmed, and never repeated while its claim stands",
    (work, call) =>
      realGuard(
        Effect.orElseSucceed(work, () => ({ run: 0, padding: "" })),
        call
      )
  ],
  ["gives no grace", "a run is stopped only for a reason, and then in time", withOptions({ grace: Duration.zero })],
  ["ignores maxRun", "a run is stopped only for a reason, and then in time", withOptions({ maxRun: "1 minute" })],
  ["does not wait", "every error has its cause", withOptions({ wait: Duration.zero })],
  ["waits too long", "a call that runs nothing ends within wait and timeout", withOptions({ wait: "1 minute" })],
  [
    "leaks a fiber",
    "nothing is left behind",
    (work, call) => Effect.zipRight(Effect.forkDaemon(Effect.async(() => {})), realGuard(work, call))
  ],
  [
    "leaks a timer",
    "nothing is left behind",
    (work, call) =>
      Effect.onExit(realGuard(work, call), (exit) =>
        Exit.isFailure(exit) ? Effect.forkDaemon(Effect.interruptible(Effect.sleep("1 hour"))) : Effect.void
      )
  ]
]

const storeRules: Record<keyof typeof brokenStores, RuleName> = {
  "a claim reads, then writes": "one holder at a time",
  "a release does not check the owner": "no run after a confirm",
  "a confirm does not check the owner": "all callers of a key see one result",
  "a claim never lapses": "every message is handled once faults stop",
  "a processed key is kept for a second": "no run after a confirm",
  "fingerprints are dropped": "every acked message was handled",
  "an owner's second claim is refused, as by SET NX": "a run is stopped only for a reason, and then in time",
  "a release does nothing": "every error has its cause"
}

/** Whether some seed breaks the rule with the mistake, and not without it. */
const catches = async (rule: RuleName, broken: Subject, sound: Subject) => {
  for (let seed = 1; seed <= 1000; seed++) {
    const scenario = { ...scenarioOf(seed), tier: "withIdempotency" as const }
    const breaks = async (subject: Subject) =>
      (await check(scenario, subject)).breaches.some((breach) => breach.rule === rule)
    if ((await breaks(broken)) && !(await breaks(sound))) return true
  }
  return false
}

it.each(brokenGuards)("catches a guard that %s, as a breach of: %s", async (_, rule, guard) => {
  expect(await catches(rule, { guard }, { guard: rewired((send) => send) })).toBe(true)
})

it.each(Object.entries(storeRules))("catches a store where %s, as a breach of: %s", async (mistake, rule) => {
  expect(await catches(rule, { store: brokenStores[mistake as keyof typeof storeRules] }, {})).toBe(true)
})
