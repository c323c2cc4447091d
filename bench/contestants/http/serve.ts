import { once } from "node:events"
import type { RequestListener } from "node:http"
import { createServer } from "node:http"
import type { AddressInfo } from "node:net"
import type { Contestant, Setting } from "../../harness/contestant.js"
import { expectCount } from "../../harness/contestant.js"
import { openRemote } from "../../harness/remote.js"
import type { Workload } from "../../harness/workload.js"

export const host = "127.0.0.1"
export const path = "/payments"

/** Loads a server of this process from another process, which checks the answers. This one counts handler runs. */
export const underLoad = async (
  setting: Setting,
  workload: Workload,
  port: number,
  close: () => Promise<unknown>
): Promise<Contestant> => {
  const worker = new URL("../../harness/worker.js", import.meta.url)
  const load = await openRemote(worker, "http/load", { ...setting, url: `http://${host}:${port}${path}` })
  return {
    run: async (phase, budget) => {
      workload.runs = 0
      const sample = await load.run(phase, budget)
      const everyRequestRuns = phase === "first" || setting.variant === "unguarded"
      expectCount("handler runs", workload.runs, everyRequestRuns ? sample.calls : 0)
      return sample
    },
    close: () => load.close().then(close)
  }
}

/** Serves `listener` on a free loopback port, and resolves to the port. */
export const listen = async (listener: RequestListener): Promise<number> => {
  const server = createServer(listener).listen(0, host)
  await once(server, "listening")
  return (server.address() as AddressInfo).port
}
