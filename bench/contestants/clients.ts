// The clients of the peers and the floors.
import { createClient, createCluster } from "@redis/client"
import pg from "pg"
import type { Setting } from "../harness/contestant.js"
import { poolSize } from "./pool.js"

/** The commands that a standalone and a cluster client share. */
export type RedisClient = Pick<ReturnType<typeof createClient>, "get" | "set" | "del" | "ttl" | "persist" | "close">

/** node-redis, which the peers document. It pipelines the commands of one tick. */
export const connectRedis = async ({ store, url }: Setting): Promise<RedisClient> => {
  // Its default timeout sets a timer for every command, which would slow the peers down.
  const commandOptions = { timeout: 0 }
  const maintNotifications = "disabled"
  const client =
    store === "cluster"
      ? createCluster({ commandOptions, defaults: { maintNotifications }, rootNodes: [{ url }] })
      : createClient({ commandOptions, maintNotifications, url })
  await client.connect()
  return client as RedisClient
}

export const openPool = ({ url }: Setting): pg.Pool =>
  new pg.Pool({ connectionString: url, max: poolSize, idleTimeoutMillis: 0 })
