import { type ChildProcess, spawn } from "node:child_process"
import { once } from "node:events"
import { closeSync, openSync, readFileSync } from "node:fs"
import { mkdtemp } from "node:fs/promises"
import { tmpdir } from "node:os"
import { join } from "node:path"
import { setTimeout as sleep } from "node:timers/promises"
import { killTree } from "./killTree.js"
import { freePort, host, retryPortRace } from "./ports.js"

/** A throwaway server on 127.0.0.1. It also stops when this process ends, however that happens. */
export interface Server {
  readonly url: string
  readonly host: string
  readonly port: number
  /** Ends the server and removes its data. Safe to call twice. */
  readonly stop: () => Promise<void>
  /** Sends SIGKILL to every process of the server, and keeps its data. */
  readonly kill: () => Promise<void>
  /** Starts it again on the same port and data, killing it first if it runs. Resolves when it is ready. */
  readonly restart: () => Promise<void>
}

interface Launch {
  readonly url: string
  readonly command: string
  readonly args: ReadonlyArray<string>
  readonly env: NodeJS.ProcessEnv
  readonly user?: { readonly uid: number; readonly gid: number } | undefined
  /** What the server logs once it serves. Unlike a connection, this cannot come from a stranger on the same port. */
  readonly ready: RegExp
}

/** Polls until `condition` holds, for two minutes at most. */
export const waitUntil = async (what: string, condition: () => boolean | Promise<boolean>): Promise<void> => {
  const deadline = performance.now() + 120_000
  while (!(await condition())) {
    if (performance.now() > deadline) throw new Error(`Timed out waiting until ${what}`)
    await sleep(20)
  }
}

// Reads the server's current pid, a line at a time, and cleans up when its input closes. The kernel closes it when
// this process dies, so stop(), an exit and a SIGKILL all take this one path.
const watchdogScript = `
while read -r line; do pid=$line; done
if [ -n "$pid" ]; then
  kill -s "$2" -- "-$pid"
  tries=0
  while kill -s 0 "$pid" && [ $((tries += 1)) -le 250 ]; do sleep 0.02; done
  kill -s KILL -- "-$pid"
fi
rm -rf "$1" || { sleep 1; rm -rf "$1"; }`

const isRunning = (child: ChildProcess): boolean => child.exitCode === null && child.signalCode === null

const exited = async (child: ChildProcess): Promise<void> => {
  child.ref()
  if (isRunning(child)) await once(child, "exit")
}

/** Runs the program that `prepare` describes, with a free port and a temporary folder of its own. */
export const startServer = (
  name: string,
  prepare: (place: { readonly port: number; readonly folder: string }) => Promise<Launch>,
  stopSignal: "KILL" | "QUIT" = "KILL"
): Promise<Server> =>
  retryPortRace(async () => {
    const port = await freePort()
    const folder = await mkdtemp(join(tmpdir(), `idempotency-${name}-`))
    const watchdog = spawn("/bin/sh", ["-c", watchdogScript, "watchdog", folder, stopSignal], {
      detached: true,
      stdio: ["pipe", "ignore", "ignore"]
    })
    watchdog.unref()
    const watch = (pid: number | ""): unknown => watchdog.stdin.writable && watchdog.stdin.write(`${pid}\n`)
    let current: ChildProcess | undefined

    const stop = async (): Promise<void> => {
      watchdog.stdin.end()
      await exited(watchdog)
      if (current !== undefined) await exited(current)
    }

    const kill = async (): Promise<void> => {
      if (current?.pid === undefined || !isRunning(current)) return
      const areGone = killTree(current.pid)
      await exited(current)
      await waitUntil(`every process of ${name} is gone`, areGone)
    }

    const launch = async ({ command, args, env, user, ready }: Launch): Promise<void> => {
      if (!watchdog.stdin.writable) throw new Error(`${name} was stopped, and its data is gone`)
      const logFile = join(folder, "output.log")
      const log = openSync(logFile, "w")
      const child = spawn(command, args, { ...user, cwd: folder, env, detached: true, stdio: ["ignore", log, log] })
      closeSync(log)
      if (child.pid === undefined) throw (await once(child, "error"))[0]
      current = child
      watch(child.pid)
      child.once("exit", () => watch("")).unref()
      let output = ""
      try {
        await waitUntil(`${name} is ready`, () => {
          output = readFileSync(logFile, "utf8")
          if (!isRunning(child)) throw new Error(`${name} exited before it was ready`)
          return ready.test(output)
        })
      } catch (error) {
        throw new Error(`${(error as Error).message}:\n${output}`)
      }
    }

    try {
      const description = await prepare({ port, folder })
      await launch(description)
      return { url: description.url, host, port, stop, kill, restart: () => kill().then(() => launch(description)) }
    } catch (error) {
      await stop()
      throw error
    }
  })

/** Builds something from several servers. `stop` ends all that were passed to `own`, and so does a failed build. */
export const startGroup = async <A extends object>(
  build: (own: (starting: Promise<Server>) => Promise<Server>) => Promise<A>
): Promise<A & Pick<Server, "stop">> => {
  const members: Array<Promise<Server>> = []
  const stop = async (): Promise<void> => {
    const results = await Promise.allSettled(members)
    await Promise.all(results.map((result) => (result.status === "fulfilled" ? result.value.stop() : undefined)))
  }
  try {
    const built = await build((starting) => {
      members.push(starting)
      return starting
    })
    return { ...built, stop }
  } catch (error) {
    await stop()
    throw error
  }
}
