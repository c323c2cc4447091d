import { writeFile } from "node:fs/promises"
import { join } from "node:path"
import { environment, locate, type Package } from "./install.js"
import { host } from "./ports.js"
import { type Server, startServer } from "./server.js"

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
