import { host } from "./ports.js"
import { startRedis, startRedisProcess, waitForAll } from "./redis.js"
import { type Server, startGroup } from "./server.js"

export interface RedisSentinel {
  /** ioredis takes them as they are: `new Redis({ sentinels, name })`. */
  readonly sentinels: Array<Server>
  readonly name: string
  /** The server that starts as the master. */
  readonly master: Server
  /** The server that starts as its replica. */
  readonly replica: Server
  /** Kills `master`, and resolves when every sentinel names `replica` in its place. Works once. */
  readonly failover: () => Promise<void>
  readonly stop: () => Promise<void>
}

const name = "main"

/** Starts a master, a replica and three sentinels, which take the master for dead after a second of silence. */
export const startRedisSentinel = (): Promise<RedisSentinel> =>
  startGroup(async (own) => {
    const master = await own(startRedis({ args: ["--repl-diskless-sync-delay", "0"] }))
    const replica = await own(startRedis({ args: ["--replicaof", host, String(master.port)] }))
    // Sentinels ask for replicas only every ten seconds, so this one must be there the first time.
    await waitForAll("the replica is in sync", [master], ["INFO", "replication"], (info) => /state=online/.test(info))

    const config = [
      `sentinel monitor ${name} ${host} ${master.port} 2`,
      `sentinel down-after-milliseconds ${name} 1000`,
      `sentinel failover-timeout ${name} 3000`
    ]
    const sentinels = await Promise.all(
      [1, 2, 3].map(() => own(startRedisProcess(["--sentinel"], config, /\+monitor/)))
    )
    await waitForAll("the sentinels know each other and the replica", sentinels, ["INFO", "sentinel"], (info) =>
      /status=ok.*slaves=1,sentinels=3/.test(info)
    )

    let failedOver = false
    const failover = async (): Promise<void> => {
      if (failedOver) throw new Error("The replica was promoted already: start another group to fail over again")
      failedOver = true
      await master.kill()
      await waitForAll("the replica is promoted", sentinels, ["INFO", "sentinel"], (info) =>
        info.includes(`status=ok,address=${host}:${replica.port},`)
      )
    }
    return { sentinels, name, master, replica, failover }
  })
