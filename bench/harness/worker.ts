// The process that one contestant runs in. It answers each request of remote.ts with one reply.
import { writeFile } from "node:fs/promises"
import { Session } from "node:inspector/promises"
import type { Budget, Contestant, Open, Phase, Sample, Setting } from "./contestant.js"

export type Request =
  | { readonly type: "open"; readonly module: string; readonly setting: Setting }
  | { readonly type: "run"; readonly phase: Phase; readonly budget: Budget; readonly profile: string | undefined }
  | { readonly type: "close" }

export type Reply = { readonly value: unknown } | { readonly error: string }

const profiled = async (file: string, run: () => Promise<Sample>): Promise<Sample> => {
  const session = new Session()
  session.connect()
  await session.post("Profiler.enable")
  await session.post("Profiler.setSamplingInterval", { interval: 200 })
  await session.post("Profiler.start")
  const sample = await run()
  const { profile } = await session.post("Profiler.stop")
  session.disconnect()
  await writeFile(file, JSON.stringify(profile))
  return sample
}

let contestant: Contestant

const answer = async (request: Request): Promise<unknown> => {
  switch (request.type) {
    case "open": {
      const module: { default: Open } = await import(`../contestants/${request.module}.js`)
      contestant = await module.default(request.setting)
      return
    }
    case "run": {
      const run = (): Promise<Sample> => contestant.run(request.phase, request.budget)
      return request.profile === undefined ? run() : profiled(request.profile, run)
    }
    case "close":
      await contestant.close()
  }
}

const reply = (message: Reply): unknown => process.send?.(message)

process.on("message", (request: Request) => {
  answer(request).then(
    (value) => reply({ value }),
    (error: unknown) => reply({ error: String(error) })
  )
})
process.on("disconnect", () => process.exit())
