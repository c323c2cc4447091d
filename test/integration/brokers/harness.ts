import { Cause, Context, Effect, ExecutionStrategy, Exit, Layer, Logger, Metric, Scope } from "effect"
import * as MemoryStorage from "effect-idempotency/memory"
import { Publisher } from "effect-idempotency/outbox"
import { fork } from "node:child_process"
import { once } from "node:events"
import { setTimeout as sleep } from "node:timers/promises"
import { startProxy } from "../../../scripts/servers/index.js"
import type { Broker } from "./brokers.js"
import { consumers, type Handler, type Message, publishers } from "./consumers.js"

export const quick = { minBackoff: "10 millis", maxBackoff: "50 millis" } as const

/** Polls until `condition` holds. */
export const until = async (what: string, condition: () => unknown, millis = 180_000) => {
  const deadline = performance.now() + millis
  while (!(await condition())) {
    if (performance.now() > deadline) throw new Error(`Timed out waiting until ${what}`)
    await sleep(100)
  }
}

/** The value of `idempotency_<metric>_total` for one subscriber. */
export const counted = (metric: string, subscriber: string): number => {
  const found = Metric.globalMetricRegistry
    .snapshot()
    .find(
      ({ metricKey }) =>
        metricKey.name === `idempotency_${metric}_total` && metricKey.tags.some((tag) => tag.value === subscriber)
    )
  return (found?.metricState as { count: number } | undefined)?.count ?? 0
}

export const encoded = (topic: string, id: string, payload: unknown = id, more: object = {}) => ({
  id,
  topic,
  ...more,
  body: JSON.stringify({ id, topic, ...more, payload })
})

type AnyLayer = Layer.Layer<never, unknown, unknown>

/** One test's services, with a memory Storage unless `services` has another. `close` ends all that was opened in it. */
export const stage = async (broker: Broker, services: AnyLayer = MemoryStorage.layer()) => {
  const root = Effect.runSync(Scope.make())
  const logs: Array<string> = []
  const logger = Logger.replace(
    Logger.defaultLogger,
    Logger.make(({ cause, message }) =>
      logs.push(`${String(message)} ${Cause.isEmpty(cause) ? "" : Cause.pretty(cause)}`)
    )
  )
  const base = Layer.provideMerge(services, logger) as Layer.Layer<unknown>
  const runtime = await Effect.runPromise(Scope.extend(Layer.toRuntime(base), root))
  const run = <A>(effect: Effect.Effect<A, unknown, unknown>) => Effect.runPromise(Effect.provide(effect, runtime))
  const closer = (scope: Scope.CloseableScope) => () => run(Scope.close(scope, Exit.void))

  const open = async <A>(layer: Layer.Layer<A, unknown, unknown>) => {
    const scope = await run(Scope.fork(root, ExecutionStrategy.sequential))
    return { context: await run(Layer.buildWithScope(layer, scope)), close: closer(scope) }
  }

  const consume = async (
    queue: string,
    handler: Handler = () => Effect.void,
    options: object = {},
    url = broker.server.url
  ) => {
    const runs: Array<Message> = []
    const layer = consumers[broker.name](url, queue, (message) => (runs.push(message), handler(message)), options)
    const { close } = await open(layer)
    return {
      layer,
      runs,
      close,
      payloads: () => runs.map((message) => message.payload),
      ran: (count: number) => until(`${count} runs`, () => runs.length >= count),
      /** Closes, and waits until the broker has nothing left. */
      finish: async () => {
        if (broker.name === "amqp") await close()
        await until("the queue is empty", async () => (await broker.pending(queue)) === 0)
        await close()
      }
    }
  }

  const publisher = async (layer: Layer.Layer<Publisher> = publishers[broker.name](broker.server.url)) => {
    const { publish } = Context.get((await open(layer)).context, Publisher)
    type Messages = Parameters<typeof publish>[0]
    return Object.assign((...messages: Messages) => run(publish(messages)), {
      /** Gives up as the relay does at its `publishTimeout`. */
      briefly: (...messages: Messages) => run(Effect.either(Effect.timeout(publish(messages), "100 millis")))
    })
  }

  const proxy = async () => {
    const started = await startProxy(broker.server.port)
    await run(Scope.addFinalizer(root, Effect.promise(started.stop)))
    return { ...started, url: broker.server.url.replace(/\d+$/, String(started.port)) }
  }

  const dead = async (queue: string, count = 1) => {
    await until(`${count} dead letters`, async () => (await broker.deadLetters(queue)).length >= count)
    return broker.deadLetters(queue)
  }

  return { run, open, consume, publisher, proxy, dead, logs, close: closer(root) }
}

export type Stage = Awaited<ReturnType<typeof stage>>

export const onStage = async (broker: Broker, body: (stage: Stage) => Promise<unknown>, services?: AnyLayer) => {
  const made = await stage(broker, services)
  try {
    await body(made)
  } finally {
    await made.close()
  }
}

/** Runs a script of this folder, until its handler has started. */
export const startWorker = async (script: string, args: ReadonlyArray<string>) => {
  const worker = fork(new URL(script, import.meta.url), args, { execArgv: ["--import", "tsx"] })
  const exited = once(worker, "exit")
  const [first] = await Promise.race([once(worker, "message"), exited])
  if (first !== "started") throw new Error(`The worker ended by itself, with ${first}`)
  return { worker, kill: () => (worker.kill("SIGKILL"), exited) }
}

export const killMidHandler = async (broker: Broker, queue: string, redisUrl: string, options: object = {}) => {
  const args = [broker.name, broker.server.url, queue, redisUrl, JSON.stringify(options)]
  await (await startWorker("doomedWorker.ts", args)).kill()
}
