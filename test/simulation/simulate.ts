import { Cause, Duration, Effect, Exit } from "effect"
import type { Storage } from "effect-idempotency"
import * as MemoryStorage from "effect-idempotency/memory"
import { type Event, Log } from "../../src/testing/cluster/Log.js"
import { type Attempt, Broker } from "../../src/testing/cluster/Broker.js"
import { VirtualTime } from "../../src/testing/VirtualTime.js"
import { Declined, type Guard, maxResultBytes, realGuard, type Work } from "./guards.js"
import type { Scenario, Script } from "./scenario.js"

/** One run of the handler, as the handler itself tells it. */
export interface Run {
  readonly id: number
  readonly attempt: number
  readonly script: Script
  readonly start: Event
  end?: Event
  interrupted?: boolean
}

/** Everything that the checker is given. */
export interface History {
  readonly scenario: Scenario
  readonly events: ReadonlyArray<Event>
  readonly runs: ReadonlyArray<Run>
  /** What kept the simulation from ending cleanly. */
  readonly leftBehind: ReadonlyArray<string>
}

/** What a mutation test replaces. */
export interface Subject {
  readonly guard?: Guard
  readonly store?: (backend: Storage.Backend) => Storage.Backend
}

const quick: Script = { takes: 0, ends: "succeed", stubborn: false }
const longAfterAnyFault = Duration.minutes(2)

/** Each delivery's claims get a ttl of their own, which is how the checker knows whose they are. */
export const ttlOf = (scenario: Scenario, attempt: number) => scenario.limits.claimTtl + attempt

const endings: Record<Script["ends"], (run: number) => Work> = {
  succeed: (run) => Effect.succeed({ run, padding: "" }),
  huge: (run) => Effect.succeed({ run, padding: "x".repeat(maxResultBytes) }),
  final: (run) => Effect.fail(Declined.make({ run })),
  fail: (run) => Effect.fail({ _tag: "Passing", run }),
  die: (run) => Effect.die({ _tag: "Defect", run }),
  hang: () => Effect.async(() => {})
}

/** Plays a scenario on several workers that run the guard, on virtual time. */
export const simulate = async (scenario: Scenario, subject: Subject = {}): Promise<History> => {
  const { batching, limits, messages, schedule, scripts, tier } = scenario
  const { guard = realGuard, store = (backend) => backend } = subject
  const time = new VirtualTime()
  const log = new Log(() => time.unsafeCurrentTimeMillis())
  const runs: Array<Run> = []
  const leftBehind: Array<string> = []

  const work = ({ id: attempt, worker }: Attempt): Work =>
    Effect.uninterruptibleMask((restore) => {
      const id = runs.length + 1
      const script = scripts[runs.length] ?? quick
      const note = (text: string) => log.add(worker.id, { _tag: "Note", text: `* run ${id} ${text}` })
      const run: Run = { id, attempt, script, start: note(`starts, for delivery ${attempt}`) }
      runs.push(run)
      const busy = script.takes === 0 ? worker.step : Effect.zipRight(Effect.sleep(script.takes), worker.step)
      return restore(
        Effect.zipRight(script.stubborn ? Effect.uninterruptible(busy) : busy, endings[script.ends](id))
      ).pipe(
        Effect.onExit((exit) =>
          Effect.sync(() => {
            const interrupted = Exit.isInterrupted(exit)
            const end = note(interrupted ? "is interrupted" : `ends: ${script.ends}`)
            if (log.events[end.index] === end) Object.assign(run, { end, interrupted })
          })
        )
      )
    })

  // A consumer acks a final error.
  const consume = (attempt: Attempt) =>
    guard(work(attempt), {
      tier,
      message: messages[attempt.message]!,
      claimTtl: Duration.millis(ttlOf(scenario, attempt.id))
    }).pipe(Effect.catchIf((error) => (error as { _tag?: string })._tag === "Declined", Effect.succeed))

  const options = {
    maxResultBytes,
    retention: Duration.millis(limits.retention),
    wait: Duration.millis(limits.wait),
    grace: Duration.millis(limits.grace),
    maxRun: Duration.millis(limits.maxRun),
    timeout: Duration.millis(limits.timeout)
  }

  const program = Effect.gen(function* () {
    const backend = store({ ...(yield* MemoryStorage.backend({ maxBytes: 1 << 20 })), batching })
    const broker = yield* Broker.make<never>({ backend, options }, log, schedule, consume)
    yield* broker.deliver(messages.length, schedule.deliveries)
    yield* Effect.sleep(longAfterAnyFault)
    if (time.timers > 0) leftBehind.push(`${time.timers} timers in idle workers`)
    log.seal()
    yield* broker.shutDown()
    broker.hangUp()
    yield* Effect.sleep(1)
    for (const { fibers, id, state } of broker.workers) {
      if (state !== "crashed" && fibers.size > 0)
        leftBehind.push(`${fibers.size} fibers in worker ${id}, after its Layer closed`)
    }
  })

  const exit = await time.run(Effect.scoped(program))
  if (exit === undefined) leftBehind.push("a delivery that never ends")
  else if (Exit.isFailure(exit)) throw Cause.squash(exit.cause)
  return {
    scenario,
    events: log.events,
    runs: runs.filter(({ start }) => log.events[start.index] === start),
    leftBehind
  }
}
