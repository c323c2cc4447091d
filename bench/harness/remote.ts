import { fork } from "node:child_process"
import { once } from "node:events"
import type { Budget, Phase, Sample, Setting } from "./contestant.js"
import type { Reply, Request } from "./worker.js"

const patienceMillis = 120_000

/** A contestant in a process of its own. After a rejection the process is gone. */
export interface Remote {
  readonly run: (phase: Phase, budget: Budget, profile?: string) => Promise<Sample>
  readonly close: () => Promise<void>
}

/** Starts `contestants/<module>` under the compiled worker, on plain Node. */
export const openRemote = async (worker: string | URL, module: string, setting: Setting): Promise<Remote> => {
  // No loader, and none of the caller's variables: PGHOST, AWS_* or NODE_OPTIONS must not steer a contestant.
  const child = fork(worker, { execArgv: [], env: { NODE_ENV: "production" }, stdio: ["ignore", 2, 2, "ipc"] })
  const exited = once(child, "exit")
  const kill = async (): Promise<void> => {
    child.kill("SIGKILL")
    await exited
  }

  const ask = async (request: Request): Promise<unknown> => {
    try {
      child.send(request, () => {})
      const reply = await Promise.race([
        once(child, "message", { signal: AbortSignal.timeout(patienceMillis) }).then(
          ([message]) => message as Reply,
          (): Reply => ({ error: `no answer in ${patienceMillis / 1000} s` })
        ),
        exited.then(([code, signal]): Reply => ({ error: `the process ended with ${signal ?? code}` }))
      ])
      if ("error" in reply) throw new Error(reply.error)
      return reply.value
    } catch (error) {
      await kill()
      throw error
    }
  }

  await ask({ type: "open", module, setting })
  return {
    run: async (phase, budget, profile) => (await ask({ type: "run", phase, budget, profile })) as Sample,
    close: async () => {
      await ask({ type: "close" })
      await kill()
    }
  }
}
