import { writeFile } from "node:fs/promises"
import { join } from "node:path"
import { Redis } from "ioredis"
import { environment, locate, type Package } from "./install.js"
import { host } from "./ports.js"
import { type Server, startServer, waitUntil } from "./server.js"

const redis: Package = {
  program: "redis-server",
  names: { apt: "redis-server", conda: "redis-server", dnf: "redis", apk: "redis", brew: "redis" }
}

export interface RedisOptions {
  /** More arguments for redis-server, such as `["--maxmemory", "8mb"]`. */
  readonly args?: ReadonlyArray<string>
  /** Syncs every write to an append-only file, so that data survives `kill`. By default nothing is persisted. */
  readonly appendOnly?: boolean
}

/** Runs redis-server on a config file of its own, which a sentinel needs and a failover rewrites. */
export const startRedisProcess = async (
  args: ReadonlyArray<string>,
  config: ReadonlyArray<string>,
  ready: RegExp
): Promise<Server> => {
  const program = await locate(redis)
  return startServer("redis", async ({ port, folder }) => {
    const file = join(folder, "redis.conf")
    await writeFile(file, [`bind ${host}`, `port ${port}`, ...config, ""].join("\n"))
    const url = `redis://${host}:${port}`
    return { url, command: program.path, args: [file, ...args], env: environment(program), ready }
  })
}

/** Starts a standalone Redis. */
export const startRedis = ({ args = [], appendOnly = false }: RedisOptions = {}): Promise<Server> =>
  startRedisProcess(
    args,
    ['save ""', ...(appendOnly ? ["appendonly yes", "appendfsync always"] : [])],
    /Ready to accept connections/
  )

/** Lends `use` a connection to each server, and closes them after it. */
export const withClients = async <A>(
  servers: ReadonlyArray<Server>,
  use: (clients: ReadonlyArray<Redis>) => Promise<A>
): Promise<A> => {
  const clients = servers.map(({ url }) => new Redis(url, { enableReadyCheck: false, retryStrategy: () => null }))
  try {
    return await use(clients)
  } finally {
    for (const client of clients) client.disconnect()
  }
}

/** Waits until every server's reply to `command` passes `check`. */
export const waitForAll = (
  what: string,
  servers: ReadonlyArray<Server>,
  [command, ...args]: readonly [string, ...Array<string>],
  check: (reply: string) => boolean
): Promise<void> =>
  withClients(servers, (clients) =>
    waitUntil(what, async () => {
      const replies = await Promise.all(clients.map((client) => client.call(command, ...args)))
      return replies.map(String).every(check)
    })
  )
