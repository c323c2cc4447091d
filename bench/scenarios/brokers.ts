import { type Server, startNats, startRabbitMq } from "../../scripts/servers/index.js"
import type { Scenario } from "../harness/scenario.js"
import { redis, type StartStore } from "../harness/stores.js"

const beside =
  (name: string, start: () => Promise<Server>): StartStore =>
  async () => {
    const [store, broker] = [await redis(), await start()]
    const stop = (): Promise<unknown> => Promise.all([store.stop(), broker.stop()])
    return { ...store, brokerUrl: broker.url, description: `${store.description} and ${name}`, stop }
  }

// As in most deployments, BullMQ shares its Redis with the guard.
const sameRedis: StartStore = () => redis().then((store) => ({ ...store, brokerUrl: store.url }))

const scenario = (id: string, name: string, store: StartStore): Scenario => ({
  id: `wide/brokers/${id}`,
  title: `Consumer, ${name}`,
  store,
  work: { concurrency: 64 },
  phases: ["first"],
  stretch: 4,
  entries: [
    { name: "guarded on Redis", role: "ours", module: `brokers/${id}` },
    { name: "guarded in memory", role: "ours", module: `brokers/${id}`, work: { variant: "memory" } },
    { name: "unguarded", role: "floor", module: `brokers/${id}`, work: { variant: "unguarded" } }
  ],
  comparisons: ["guarded on Redis", "guarded in memory"].map((of) => ({ of, against: "unguarded" }))
})

export const brokers: ReadonlyArray<Scenario> = [
  scenario("bullmq", "BullMQ", sameRedis),
  scenario("nats", "NATS JetStream", beside("nats-server", startNats)),
  scenario("amqp", "a RabbitMQ quorum queue", beside("RabbitMQ", startRabbitMq))
]
