import { jetstream, jetstreamManager } from "@nats-io/jetstream"
import { connect as connectNats } from "@nats-io/transport-node"
import amqp from "amqplib"
import { Cluster, Redis } from "ioredis"
import { spawn, spawnSync } from "node:child_process"
import { once } from "node:events"
import { mkdtempSync, readdirSync, readFileSync, readlinkSync, rmSync, chmodSync } from "node:fs"
import { type AddressInfo, connect, createServer } from "node:net"
import { tmpdir } from "node:os"
import { join } from "node:path"
import pg from "pg"
import { describe, expect, it, onTestFinished, vi } from "vitest"
import * as Servers from "../../scripts/servers/index.js"
import { startRedisProcess } from "../../scripts/servers/redis.js"
import { retryPortRace } from "../../scripts/servers/ports.js"

const host = "127.0.0.1"
const patiently = { timeout: 60_000 }

const started = async <A extends { stop: () => Promise<void> }>(starting: Promise<A>) => {
  const server = await starting
  onTestFinished(server.stop)
  return server
}

const closing = <A extends Redis | Cluster>(client: A) => {
  client.on("error", () => {})
  onTestFinished(() => client.disconnect())
  return client
}

const postgresClient = async (url: string) => {
  const client = new pg.Client(url).on("error", () => {})
  await client.connect()
  onTestFinished(() => client.end())
  return client
}

const query = async (url: string, text: string) => (await (await postgresClient(url)).query(text)).rows

const temporaryFolder = () => {
  const folder = mkdtempSync(join(tmpdir(), "servers-test-"))
  chmodSync(folder, 0o755)
  onTestFinished(() => rmSync(folder, { recursive: true }))
  return folder
}

const nodeArgs = (script: string) => [
  "--import=tsx",
  "--input-type=module",
  `--eval=import * as Servers from "./scripts/servers/index.ts"; ${script}`
]

describe("a server keeps its data through kill and restart", () => {
  it("Redis, when append-only", async () => {
    const server = await started(Servers.startRedis({ appendOnly: true, args: ["--maxmemory", "8mb"] }))
    await closing(new Redis(server.url)).set("key", "kept")
    await server.kill()
    await expect(once(connect(server.port, host), "connect")).rejects.toThrow("ECONNREFUSED")
    await server.restart()
    const redis = closing(new Redis(server.url))
    expect(await redis.get("key")).toBe("kept")
    expect(await redis.config("GET", "maxmemory")).toEqual(["maxmemory", "8388608"])
  })

  it("Postgres, with a busy backend", async () => {
    const server = await started(Servers.startPostgres({ settings: { work_mem: "5MB" } }))
    await query(server.url, "create table kept as select 'żółw' as word")
    const busy = query(server.url, "do $$ begin loop end loop; end $$").catch(String)
    await vi.waitFor(async () => {
      expect(await query(server.url, "select from pg_stat_activity where query like 'do %'")).toHaveLength(1)
    }, patiently)
    await server.kill()
    expect(await busy).toMatch(/terminated unexpectedly|ECONNRESET/)
    await server.restart()
    expect(await query(server.url, "select word, length(word) from kept")).toEqual([{ word: "żółw", length: 4 }])
    const names = "'{fsync,synchronous_commit,max_connections,work_mem}'::text[]"
    const settings = await query(server.url, `select current_setting(unnest(${names})) as value`)
    expect(settings.map((row) => row.value)).toEqual(["on", "on", "300", "5MB"])
  })

  it("NATS", async () => {
    const server = await started(Servers.startNats())
    const before = await connectNats({ servers: server.url })
    await (await jetstreamManager(before)).streams.add({ name: "orders", subjects: ["orders"] })
    await jetstream(before).publish("orders", "kept")
    await before.close()
    await server.kill()
    await server.restart()
    const after = await connectNats({ servers: server.url })
    onTestFinished(() => after.close())
    expect((await (await jetstreamManager(after)).streams.getMessage("orders", { seq: 1 }))?.string()).toBe("kept")
  })

  it("RabbitMQ", async () => {
    const server = await started(Servers.startRabbitMq())
    const before = await amqp.connect(server.url)
    const channel = await before.createConfirmChannel()
    await channel.assertQueue("orders", { durable: true })
    channel.sendToQueue("orders", Buffer.from("kept"), { persistent: true })
    await channel.waitForConfirms()
    await before.close()
    await server.kill()
    await server.restart()
    const after = await amqp.connect(server.url)
    onTestFinished(() => after.close())
    const message = await (await after.createChannel()).get("orders")
    expect(message && message.content.toString()).toBe("kept")
  })
})

it("PgBouncer shares one backend between open clients, also after a restart", async () => {
  const bouncer = await started(Servers.startPgBouncer(await started(Servers.startPostgres()), { poolSize: 1 }))
  await bouncer.restart()
  const [first, second] = await Promise.all([1, 2].map(() => query(bouncer.url, "select pg_backend_pid()")))
  expect(first).toEqual(second)
})

it("a reshard moves keys between nodes under a working client", async () => {
  const { nodes, reshard } = await started(Servers.startRedisCluster())
  const cluster = closing(new Cluster([...nodes]))
  const keys = Array.from({ length: 1000 }, (_, index) => `key:${index}`)
  const increment = () => Promise.all(keys.map((key) => cluster.incr(key)))
  const sizes = () => Promise.all(nodes.map(({ url }) => closing(new Redis(url)).dbsize()))
  await increment()
  const [first, second, third] = await sizes()
  const [moved] = await Promise.all([reshard(500), increment()])
  expect(moved).toBeGreaterThan(0)
  expect(await sizes()).toEqual([first! - moved, second! + moved, third])
  expect(new Set(await increment())).toEqual(new Set([3]))
  await expect(reshard(16_384)).rejects.toThrow("slotCount must be a whole number from 1 to")
})

it("a failover moves a Sentinel client to the replica", async () => {
  const { sentinels, name, replica, failover } = await started(Servers.startRedisSentinel())
  const redis = closing(new Redis({ sentinels, name, maxRetriesPerRequest: null }))
  await redis.incr("count")
  await redis.wait(1, 0)
  await failover()
  expect(await redis.incr("count")).toBe(2)
  expect(await closing(new Redis(replica.url)).get("count")).toBe("2")
  await expect(failover()).rejects.toThrow("promoted already")
})

describe("the proxy", () => {
  const proxied = async () => {
    const server = await started(Servers.startRedis())
    const proxy = await started(Servers.startProxy(server.port))
    const open = () => closing(new Redis(proxy.port, host, { retryStrategy: () => null }))
    const client = open()
    await client.ping()
    return { proxy, open, client, direct: closing(new Redis(server.url)) }
  }

  it("cuts open connections and takes new ones", async () => {
    const { proxy, open, client } = await proxied()
    proxy.cut()
    await expect(client.ping()).rejects.toThrow("Connection is closed")
    expect(await open().ping()).toBe("PONG")
  })

  it("refuses until restored", async () => {
    const { proxy, open, client } = await proxied()
    proxy.refuse()
    await expect(client.ping()).rejects.toThrow("Connection is closed")
    await expect(open().ping()).rejects.toThrow("Connection is closed")
    proxy.restore()
    expect(await open().ping()).toBe("PONG")
  })

  it("holds bytes in a black hole until restored", async () => {
    const { proxy, client, direct } = await proxied()
    proxy.blackHole()
    const held = client.incr("count")
    expect(await direct.blpop("nothing", 0.2)).toBeNull()
    expect(await direct.incr("count")).toBe(1)
    proxy.restore()
    expect(await held).toBe(2)
  })

  it("delays, and keeps the order when the delay ends", async () => {
    const { proxy, client } = await proxied()
    proxy.delay(200)
    const start = performance.now()
    await client.ping()
    expect(performance.now() - start).toBeGreaterThanOrEqual(200)
    const first = client.incr("count")
    await new Promise((resolve) => setTimeout(resolve, 20))
    proxy.restore()
    expect(await Promise.all([first, client.incr("count")])).toEqual([1, 2])
  })

  it("drops one reply, after the write", async () => {
    const { proxy, open, client } = await proxied()
    proxy.dropNextReply()
    await expect(client.incr("count")).rejects.toThrow("Connection is closed")
    expect(await open().incr("count")).toBe(2)
  })
})

describe("a failed start", () => {
  it("shows the server's own complaint", async () => {
    await expect(Servers.startRedis({ args: ["--no-such-option", "1"] })).rejects.toThrow(/exited.*no-such-option/s)
    await expect(Servers.startPostgres({ settings: { no_such: "1" } })).rejects.toThrow(/exited.*no_such/s)
  })

  it("is retried when the port was taken", async () => {
    const squatter = createServer().listen(0, host)
    await once(squatter, "listening")
    onTestFinished(() => void squatter.close())
    const attempts = [["--port", String((squatter.address() as AddressInfo).port)], []]
    const server = await started(retryPortRace(() => startRedisProcess(attempts.shift()!, [], /Ready to accept/)))
    expect(await closing(new Redis(server.url)).ping()).toBe("PONG")
  })

  it("says how to install a program that it cannot install", () => {
    const script = `
      const { locate } = await import("./scripts/servers/install.ts")
      await locate({ program: "no-such-server", names: { apt: "its-package" } })`
    const { stderr } = spawnSync(process.execPath, nodeArgs(script), { env: { PATH: "" }, encoding: "utf8" })
    expect(stderr).toMatch(/no-such-server is missing and could not be installed.*sudo apt-get install its-package/)
  })
})

// These read /proc, to see the processes and sockets that no API reports.
describe.runIf(process.platform === "linux")("on Linux", () => {
  const linkTarget = (path: string) => {
    try {
      return readlinkSync(path)
    } catch {
      return ""
    }
  }
  const processesIn = (folder: string) =>
    readdirSync("/proc").filter((pid) => linkTarget(`/proc/${pid}/cwd`).startsWith(folder))
  const dataIn = (folder: string) => readdirSync(folder).filter((name) => name.startsWith("idempotency-"))

  const listeningAddresses = (pids: Array<string>) => {
    const open = pids.flatMap((pid) => readdirSync(`/proc/${pid}/fd`).map((fd) => linkTarget(`/proc/${pid}/fd/${fd}`)))
    return readdirSync("/proc/net")
      .filter((table) => /^tcp6?$/.test(table))
      .flatMap((table) => readFileSync(`/proc/net/${table}`, "utf8").split("\n"))
      .map((line) => line.trim().split(/\s+/))
      .filter((fields) => fields[3] === "0A" && open.includes(`socket:[${fields[9]}]`))
      .map((fields) => fields[1]!.split(":")[0])
  }

  it("every server listens on loopback only, and stop leaves nothing", async () => {
    const folder = temporaryFolder()
    vi.stubEnv("TMPDIR", folder)
    onTestFinished(() => void vi.unstubAllEnvs())
    const postgres = await started(Servers.startPostgres())
    const others = [Servers.startNats, Servers.startRabbitMq, Servers.startRedisCluster, Servers.startRedisSentinel]
    const servers = await Promise.all([
      started(Servers.startPgBouncer(postgres)),
      ...others.map((start) => started<{ stop: () => Promise<void> }>(start()))
    ])
    const loopback6 = "00000000000000000000000001000000" // epmd always adds ::1.
    const addresses = listeningAddresses(processesIn(folder)).filter((address) => address !== loopback6)
    expect(addresses).toEqual(Array(17).fill("0100007F"))

    await Promise.all([postgres, ...servers].map((server) => server.stop()))
    expect(dataIn(folder)).toEqual([])
    await vi.waitFor(() => expect(processesIn(folder)).toEqual([]), patiently)
    await expect(postgres.restart()).rejects.toThrow("was stopped")
  })

  it.each(["return", "throw", "SIGINT", "SIGKILL"] as const)("nothing outlives a parent's %s", async (ending) => {
    const folder = temporaryFolder()
    const script = `
      const [redis] = await Promise.all([Servers.startRedis(), Servers.startPostgres()])
      await redis.restart()
      process.once("message", (ending) => { if (ending === "throw") throw new Error("on purpose") })
      process.send("ready")`
    const parent = spawn(process.execPath, nodeArgs(script), {
      env: { ...process.env, TMPDIR: folder },
      stdio: ["ignore", "ignore", "ignore", "ipc"]
    })
    const exit = once(parent, "exit")
    await Promise.race([once(parent, "message"), exit])
    expect(dataIn(folder)).toHaveLength(2)
    expect(processesIn(folder).length).toBeGreaterThan(2)
    if (ending === "SIGINT" || ending === "SIGKILL") parent.kill(ending)
    else parent.send(ending)
    await exit
    await vi.waitFor(() => expect([...dataIn(folder), ...processesIn(folder)]).toEqual([]), patiently)
  })
})
