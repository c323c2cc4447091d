// The servers of a scenario, on loopback, with their default durability (cluster nodes take no snapshots).
import { Cluster, Redis } from "ioredis"
import pg from "pg"
import { startPostgres, startProxy, startRedis, startRedisCluster } from "../../scripts/servers/index.js"
import type { StoreKind } from "./contestant.js"

export interface Store {
  readonly kind: StoreKind
  readonly url: string
  readonly brokerUrl?: string
  readonly description: string
  readonly empty: () => Promise<unknown>
  readonly stop: () => Promise<unknown>
}

/** Scenarios that name the same function share its server. */
export type StartStore = () => Promise<Store>

export const withRedis = async <A>(url: string, use: (client: Redis) => Promise<A>): Promise<A> => {
  const client = new Redis(url)
  return use(client).finally(() => client.disconnect())
}

export const withPostgres = async <A>(url: string, use: (client: pg.Client) => Promise<A>): Promise<A> => {
  const client = new pg.Client(url)
  await client.connect()
  return use(client).finally(() => client.end())
}

export const redisInfo = async (client: Redis, field: string): Promise<string | undefined> =>
  new RegExp(`^${field}:(\\S+)`, "m").exec(await client.info())?.[1]

/** The tables of the public schema that have been written to since they were last emptied. */
export const usedTables = async (client: pg.Client): Promise<Array<string>> => {
  const { rows } = await client.query<{ name: string }>(
    `SELECT oid::regclass::text AS name FROM pg_class
     WHERE relkind = 'r' AND relnamespace = 'public'::regnamespace AND pg_relation_size(oid) > 0`
  )
  return rows.map(({ name }) => name)
}

const nothing = async (): Promise<void> => {}

export const memory: StartStore = async () => ({
  kind: "memory",
  url: "",
  description: "",
  empty: nothing,
  stop: nothing
})

export const redis: StartStore = async () => {
  // The test servers switch snapshots off; these are the ones that Redis ships with.
  const { url, stop } = await startRedis({ args: ["--save", "3600 1 300 100 60 10000"] })
  const version = await withRedis(url, (client) => redisInfo(client, "redis_version"))
  const empty = (): Promise<unknown> => withRedis(url, (client) => client.flushall("SYNC"))
  return { kind: "redis", url, description: `Redis ${version}`, empty, stop }
}

export const cluster: StartStore = async () => {
  const { nodes, stop } = await startRedisCluster()
  const url = nodes[0]?.url ?? ""
  const client = new Cluster([url], { lazyConnect: true })
  await client.connect()
  return {
    kind: "cluster",
    url,
    description: `Redis Cluster of ${client.nodes("master").length} primaries`,
    empty: () => Promise.all(client.nodes("master").map((node) => node.flushall("SYNC"))),
    stop: () => {
      client.disconnect()
      return stop()
    }
  }
}

export const postgresWith =
  (settings: Record<string, string>): StartStore =>
  async () => {
    const { url, stop } = await startPostgres({ settings })
    const { rows } = await withPostgres(url, (client) => client.query("SHOW server_version"))
    const empty = (): Promise<unknown> =>
      withPostgres(url, async (client) => {
        const tables = await usedTables(client)
        if (tables.length > 0) await client.query(`TRUNCATE ${tables.join(", ")}`)
      })
    return { kind: "postgres", url, description: `Postgres ${rows[0].server_version.split(" ")[0]}`, empty, stop }
  }

export const postgres: StartStore = postgresWith({})

/** A server of its own behind a proxy, which makes each round trip `millis` longer. */
export const delayed =
  (start: StartStore, millis: number): StartStore =>
  async () => {
    const store = await start()
    const url = new URL(store.url)
    const proxy = await startProxy(Number(url.port))
    proxy.delay(millis)
    url.port = String(proxy.port)
    return { ...store, url: url.href, stop: () => proxy.stop().then(store.stop) }
  }
