import * as Cause from "effect/Cause"
import * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"
import * as FastCheck from "effect/FastCheck"
import * as Iterable from "effect/Iterable"
import * as Layer from "effect/Layer"
import * as Random from "effect/Random"
import { randomInt } from "node:crypto"
import { setImmediate } from "node:timers/promises"
import { toCount } from "../core/options.js"
import * as MemoryStorage from "../layers/Memory.js"
import type { Storage } from "../Storage.js"
import { Log } from "./cluster/Log.js"
import { brief, timelineOf } from "./cluster/timeline.js"
import { type Consumer, effectsIn, namer, play } from "./deliver.js"
import { findMissing, findRepeat, findUnacked, hangAdvice, voidRunsIn } from "./judge.js"
import { type Schedule, type ScheduleOptions, schedules } from "./schedules.js"
import { calmSchedule, singleFaults } from "./singleFaults.js"
import { VirtualTime } from "./VirtualTime.js"

type Services<R, RI> = NoInfer<Exclude<R | RI, Storage>>

/** Demands `layer` where the handler or the invariant needs a service. */
type LayerIfNeeded<R, RI> = [Exclude<R | RI, Storage>] extends [never] ? unknown : { readonly layer: unknown }

/** What to check, and how hard. */
export interface CheckOptions<M, R, RI = never> extends Consumer<M, R>, ScheduleOptions {
  /** The handler's services. It is built anew for each run and shared by the workers, so keep fake state in it. */
  readonly layer?: Layer.Layer<Services<R, RI>, unknown> | undefined
  /**
   * Judges the state at the end of a run, given the effects that took place: `false`, a throw or a failure is a broken
   * invariant. Unless `exactlyOnce` is set, it is not asked after a run that was cut short, which may repeat.
   */
  readonly invariant?:
    | ((effects: ReadonlyArray<string>) => boolean | void | Effect.Effect<boolean | void, unknown, RI>)
    | undefined
  /** Allows no repeat even after a crash, a lapsed claim or a spent `grace`. That takes `downstreamKey`. Default false. */
  readonly exactlyOnce?: boolean | undefined
  /** The store, and the guard's defaults. It must follow Effect's Clock. Default `MemoryStorage.layer()`. */
  readonly storage?: Layer.Layer<Storage, unknown> | undefined
  /** How many random schedules to try, after at most as many single faults. Default 100. */
  readonly runs?: number | undefined
  /** Repeats an earlier check. Default: random. */
  readonly seed?: number | undefined
  /** Tries only this schedule, such as that of an earlier failure. */
  readonly schedule?: Schedule | undefined
}

/** What a check that passed has covered. With `exactlyOnce`, nothing is allowed or skipped. */
export interface CheckSummary {
  /** Give it to `checkHandler` to try the same schedules. */
  readonly seed: number
  /** How many schedules were tried. */
  readonly schedules: number
  /** In how many a recorded effect repeated, which was allowed because its run was cut short. */
  readonly repeatsAllowed: number
  /** In how many the invariant was not asked, because a run was cut short. It may not hold there. */
  readonly invariantSkipped: number
}

/** How `checkHandler` rejects. Its message holds the problem, the timeline and the seed. */
export class CheckFailed extends Error {
  override readonly name: string = "CheckFailed"
  /** What went wrong. */
  readonly problem: string
  /** Give it to `checkHandler` to see the same failure. */
  readonly seed: number
  /** The smallest failing schedule that was found. */
  readonly schedule: Schedule
  /** What happened under that schedule. */
  readonly timeline: string

  constructor(failure: Pick<CheckFailed, "problem" | "seed" | "schedule" | "timeline">) {
    const { problem, schedule, seed, timeline } = failure
    super(`${problem}\n\n${timeline}\n\nTo see it again, pass seed: ${seed}`)
    this.problem = problem
    this.seed = seed
    this.schedule = schedule
    this.timeline = timeline
  }
}

interface Trial {
  readonly problem: string | undefined
  readonly effects: ReadonlyArray<string>
  readonly log: Log
  /** Whether a run was cut short, and so allowed to repeat. */
  readonly excused: boolean
}

/**
 * Checks a consumer under generated schedules of duplicates, reordering, lost acks, crashes and storage faults, on a
 * virtual clock. Every message must be acked, and each `recordEffect` must take place once: it may repeat only where
 * its run was cut short, as the guard's promise allows. A failure is shrunk, and rejects with a timeline and a seed.
 * A pass resolves with a summary. Where even a crash must repeat nothing, set `exactlyOnce`.
 *
 * @example
 * it("bills once", () => checkHandler({ messages: [{ id: "a" }, { id: "b" }], handler: onOrder, layer: FakeBank }))
 */
export const checkHandler = async <M, R = never, RI = never>(
  options: CheckOptions<M, R, RI> & LayerIfNeeded<R, RI>
): Promise<CheckSummary> => {
  const { messages, seed = randomInt(2 ** 31) } = options
  if (!Number.isSafeInteger(seed)) throw new RangeError(`seed must be a whole number, not ${brief(seed)}`)
  const numRuns = toCount("runs", options.runs ?? 100)
  const arbitrary = schedules(messages.length, options)
  const fail = (schedule: Schedule, { log, problem }: Trial): CheckFailed =>
    new CheckFailed({ problem: problem!, seed, schedule, timeline: timelineOf(log.events, namer(messages)) })

  const summary = { seed, schedules: 0, repeatsAllowed: 0, invariantSkipped: 0 }
  const tryAndCount = async (schedule: Schedule, expected: ReadonlyArray<string>): Promise<Trial> => {
    const trial = await tryOnce(options, schedule, seed, expected)
    summary.schedules++
    if (trial.excused && new Set(trial.effects).size < trial.effects.length) summary.repeatsAllowed++
    if (trial.excused && options.invariant !== undefined) summary.invariantSkipped++
    return trial
  }

  const calm = calmSchedule(messages.length)
  const first = await tryAndCount(calm, [])
  if (first.problem !== undefined) throw fail(calm, first)
  if (first.effects.length === 0 && options.invariant === undefined) {
    throw new TypeError(
      "There is nothing to check: call recordEffect in the handler or its fakes, or give an invariant"
    )
  }

  let failure: CheckFailed | undefined
  const passes = async (schedule: Schedule): Promise<boolean> => {
    const trial = await tryAndCount(schedule, first.effects)
    if (trial.problem !== undefined) failure = fail(schedule, trial)
    return trial.problem === undefined
  }
  const fixed =
    options.schedule === undefined
      ? Iterable.take(singleFaults(messages.length, first.log.events), numRuns)
      : [options.schedule]
  for (const schedule of fixed) if (!(await passes(schedule))) break
  if (failure === undefined && options.schedule === undefined) {
    const result = await FastCheck.check(FastCheck.asyncProperty(arbitrary, passes), { seed, numRuns, unbiased: true })
    if (result.failed && failure === undefined) throw result.errorInstance ?? new Error("fast-check was interrupted")
  }
  if (failure !== undefined) throw failure
  return summary
}

const tryOnce = async <M, R, RI>(
  options: CheckOptions<M, R, RI>,
  schedule: Schedule,
  seed: number,
  expected: ReadonlyArray<string>
): Promise<Trial> => {
  const { exactlyOnce, invariant, messages } = options
  const layer = (options.layer ?? Layer.empty) as Layer.Layer<R | RI, unknown>
  const time = new VirtualTime()
  const log = new Log(() => time.unsafeCurrentTimeMillis())
  let effects: ReadonlyArray<string> = []
  let excused = false

  const trial = Effect.gen(function* () {
    yield* play(options, schedule, log)
    const { events } = log
    const excuses = exactlyOnce === true ? [] : voidRunsIn(events)
    excused = excuses.length > 0
    effects = effectsIn(events).map(({ name }) => name)
    const problem =
      findUnacked(events, messages.length, namer(messages)) ??
      findRepeat(events, excuses) ??
      findMissing(effects, expected)
    if (problem !== undefined || invariant === undefined || excused) return problem
    return yield* ask(() => invariant(effects))
  })

  // A run never yields to the event loop, and the test runner's timeout needs it.
  await setImmediate()
  const exit = await time.run(
    trial.pipe(
      Effect.scoped,
      Effect.provide(Layer.merge(layer, options.storage ?? MemoryStorage.layer())),
      Effect.withRandom(Random.make(seed))
    )
  )
  if (exit !== undefined && Exit.isFailure(exit)) throw Cause.squash(exit.cause)
  return { problem: exit === undefined ? `The run never ended\n${hangAdvice}` : exit.value, effects, log, excused }
}

const ask = <R>(
  invariant: () => boolean | void | Effect.Effect<boolean | void, unknown, R>
): Effect.Effect<string | undefined, never, R> =>
  Effect.suspend((): Effect.Effect<boolean | void, unknown, R> => {
    const answer = invariant()
    return Effect.isEffect(answer) ? answer : Effect.succeed(answer)
  }).pipe(
    Effect.matchCause({
      onFailure: (cause) => `The invariant failed with ${brief(Cause.squash(cause))}`,
      onSuccess: (holds) => (holds === false ? "The invariant does not hold" : undefined)
    })
  )
