import { describe, it } from "@effect/vitest"
import { Context, Effect, Exit, HashMap, Layer, Logger, Option, Scope } from "effect"
import { Storage } from "effect-idempotency"
import type { YieldWrap } from "effect/Utils"
import { storages, type Worker } from "./storages.js"

type Step = YieldWrap<Effect.Effect<unknown, unknown, Scope.Scope>>
type Replies = Effect.Effect<ReadonlyArray<Storage.Reply>, unknown>

/** Stands between a worker and its store. `send` passes the batch on, and `direct` a single operation. */
export type Intercept = (
  operations: ReadonlyArray<Storage.Operation>,
  send: Replies,
  direct: (operation: Storage.Operation) => Effect.Effect<Storage.Reply, unknown>
) => Replies

/** Limits that no machine is slow enough to reach. */
export const patient = { timeout: "100 seconds", wait: "100 seconds" } as const

/** Builds a Layer until the test ends or `close` is run. */
export const start = <R, E>(layer: Layer.Layer<R, E>) =>
  Effect.gen(function* () {
    const scope = yield* Effect.acquireRelease(Scope.make(), (scope) => Scope.close(scope, Exit.void))
    const context = yield* Layer.buildWithScope(layer, scope)
    return {
      context,
      run: <A, E2, R2>(effect: Effect.Effect<A, E2, R2>) => Effect.provide(effect, context),
      close: Scope.close(scope, Exit.void)
    }
  })

const storeOf = (layer: Worker, defaults: Storage.Options) => ({
  layer,
  /** A Layer of its own over the test's store. */
  worker: (options?: Storage.Options) => start(layer({ ...defaults, ...options })),
  /** A worker whose operations are recorded in `link.sent`, and pass through `link.intercept` while that is set. `direct` goes around both. */
  tapped: (options?: Storage.Options) =>
    Effect.gen(function* () {
      const { backend } = Context.get((yield* start(layer(defaults))).context, Storage.Storage)
      const link = { sent: [] as Array<Storage.Operation>, underWay: 0, intercept: undefined as Intercept | undefined }
      const pass = (operations: ReadonlyArray<Storage.Operation>) =>
        Effect.suspend((): Replies => {
          const replies = backend.execute(operations)
          if (!Effect.isEffect(replies)) return Effect.succeed(replies)
          link.underWay++
          return Effect.ensuring(
            replies,
            Effect.sync(() => link.underWay--)
          )
        })
      const execute = (operations: ReadonlyArray<Storage.Operation>) => {
        link.sent.push(...operations)
        return link.intercept?.(operations, pass(operations), direct) ?? pass(operations)
      }
      const direct = (operation: Storage.Operation) => Effect.map(pass([operation]), (replies) => replies[0]!)
      const worker = yield* start(Storage.layer(Effect.succeed({ ...backend, execute }), { ...defaults, ...options }))
      yield* Effect.addFinalizer(() => Effect.sync(() => (link.intercept = undefined)))
      return { ...worker, link, direct }
    })
})

export interface Log {
  readonly level: string
  readonly message: string
  readonly annotations: Record<string, unknown>
}

/** Collects the logs, in place of printing them. */
export const collectLogs = (logs: Array<Log>) =>
  Logger.replace(
    Logger.defaultLogger,
    Logger.make(({ annotations, logLevel, message }) => {
      const named = Object.fromEntries(HashMap.toEntries(annotations))
      logs.push({ level: logLevel.label, message: String(message), annotations: named })
    })
  )

type Body = (
  store: ReturnType<typeof storeOf> & { readonly name: string; readonly logs: ReadonlyArray<Log> }
) => Generator<Step, void, never>

const play = ({ fresh, name }: (typeof storages)[number], defaults: Storage.Options, body: Body) => {
  const logs: Array<Log> = []
  return Effect.flatMap(fresh, (layer) => Effect.gen(() => body({ ...storeOf(layer, defaults), name, logs }))).pipe(
    Effect.scoped,
    Effect.provide(collectLogs(logs))
  )
}

/** One test for each storage, in real time. They run side by side, since they mostly wait. */
export const onEveryStorage = (title: string, body: Body) =>
  describe.concurrent(title, () => {
    for (const storage of storages) it.live(storage.name, () => play(storage, patient, body))
  })

/** A test on the memory store with the real defaults, where `TestClock` makes time exact. */
export const onTestClock = (title: string, body: Body) => it.effect(title, () => play(storages[0]!, {}, body))

/** A test in real time that sets up its own storage. */
export const live = (title: string, body: (logs: ReadonlyArray<Log>) => Generator<Step, void, never>) =>
  it.live(title, () => {
    const logs: Array<Log> = []
    return Effect.gen(() => body(logs)).pipe(Effect.scoped, Effect.provide(collectLogs(logs)))
  })

/** Asks until the answer passes, and gives that answer. The test's own timeout is the limit. */
export const eventually = <A, E, R>(ask: Effect.Effect<A, E, R>, passes: (answer: A) => boolean) =>
  Effect.gen(function* () {
    for (;;) {
      const answer = yield* ask
      if (passes(answer)) return answer
      yield* Effect.promise(() => new Promise((resolve) => setTimeout(resolve, 5)))
    }
  })

export const until = (holds: () => boolean) => eventually(Effect.sync(holds), (held) => held)

/** The key's entry, or `undefined`. */
export const entryOf = (key: string | undefined) => Effect.map(Storage.inspect(key), Option.getOrUndefined)

/** Ends once the key is in that state; `undefined` is no record. */
export const reaches = (key: string, state: Storage.State | undefined) =>
  eventually(entryOf(key), (entry) => entry?.state === state)

export const has = (operations: ReadonlyArray<Storage.Operation>, tag: Storage.Operation["_tag"]) =>
  operations.some((operation) => operation._tag === tag)

/** Fails each such operation before it reaches the store. The rest of its batch goes through. */
export const failing =
  (tag: Storage.Operation["_tag"]): Intercept =>
  (operations, _, direct) =>
    Effect.forEach(operations, (operation) =>
      operation._tag === tag
        ? Effect.succeed({ _tag: "Failed", cause: "the store is down" } as const)
        : direct(operation)
    )
