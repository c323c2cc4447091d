import type { Effect } from "effect"
import { type ChildProcess, fork } from "node:child_process"
import { once } from "node:events"
import { mkdtempSync, rmSync } from "node:fs"
import { tmpdir } from "node:os"
import { join } from "node:path"
import { onTestFinished } from "vitest"
import { waitUntil } from "../../scripts/servers/server.js"
import type { Consumer, Settings } from "./consumer.js"
import { Ledger, type Line, type LineOf, only } from "./ledger.js"

type Commands = Consumer["commands"]
type Reply = { value?: unknown; error?: string }
type Answer<Name extends keyof Commands> = Promise<Effect.Effect.Success<ReturnType<Commands[Name]>>>

// Starting a process costs more than most tests, so one that closed cleanly serves the next test.
const spares: Array<{ child: ChildProcess; clockOffset: number }> = []

const end = async (child: ChildProcess) => {
  if (child.exitCode !== null || child.signalCode !== null) return
  child.kill("SIGKILL")
  await once(child, "exit")
}

/** Pass this to `afterAll`. */
export const endSpareWorkers = async () => void (await Promise.all(spares.splice(0).map(({ child }) => end(child))))

const spawnWorker = (clockOffset: number) => {
  const preloads = ["tsx", ...(clockOffset === 0 ? [] : [new URL("wrongClock.ts", import.meta.url).href])]
  return fork(new URL("worker.ts", import.meta.url), {
    execArgv: preloads.flatMap((preload) => ["--import", preload]),
    env: { ...process.env, CLOCK_OFFSET: String(clockOffset) },
    serialization: "advanced"
  })
}

/** A worker process, as its parent sees it. */
export class Worker {
  readonly name: string
  /** Set when the process has failed at something, or ended without being killed. */
  failure: Error | undefined
  isKilled = false
  readonly #child: ChildProcess
  readonly #ready: Promise<unknown>
  readonly #clockOffset: number
  readonly #ledger: Ledger
  readonly #calls = new Map<number, (reply: Reply) => void>()
  #lastCall = 0
  #isClosed = false

  constructor(name: string, ledger: Ledger, clockOffset: number) {
    this.name = name
    this.#ledger = ledger
    this.#clockOffset = clockOffset
    const spareAt = spares.findIndex((spare) => spare.clockOffset === clockOffset)
    const spare = spareAt === -1 ? undefined : spares.splice(spareAt, 1)[0]!.child
    this.#child = spare ?? spawnWorker(clockOffset)
    this.#ready = spare ? Promise.resolve() : Promise.race([once(this.#child, "message"), once(this.#child, "exit")])
    this.#child.on("message", (reply: Reply & { call: number }) => this.#calls.get(reply.call)?.(reply))
    this.#child.on("exit", (code, signal) => {
      if (this.isKilled) return
      const error = `ended by itself (${code ?? signal})`
      this.failure ??= new Error(`Worker ${name} ${error}`)
      for (const settle of this.#calls.values()) settle({ error })
    })
  }

  /** Runs a command in the process. A killed worker never answers. */
  ask<Name extends keyof Commands>(command: Name, ...args: Parameters<Commands[Name]>) {
    return this.#call(command, args) as Answer<Name>
  }

  async open(ledgerPath: string, settings: Settings) {
    await this.#ready
    await this.#call("open", [this.name, ledgerPath, settings])
  }

  /** Closes its Layer, as a clean shutdown does. */
  async close() {
    await this.#call("close", [])
    this.#isClosed = true
  }

  async kill() {
    this.isKilled = true
    this.#ledger.append({ type: "fault", kind: "kill", victim: this.name })
    await end(this.#child)
  }

  freeze() {
    this.#ledger.append({ type: "fault", kind: "freeze", victim: this.name })
    this.#child.kill("SIGSTOP")
  }

  resume() {
    this.#child.kill("SIGCONT")
    this.#ledger.append({ type: "healed" })
  }

  async dismiss() {
    this.isKilled = true
    if (!this.#isClosed || this.failure) return end(this.#child)
    this.#child.removeAllListeners("message").removeAllListeners("exit")
    spares.push({ child: this.#child, clockOffset: this.#clockOffset })
  }

  #call(command: string, args: ReadonlyArray<unknown>) {
    const call = ++this.#lastCall
    const answer = new Promise((resolve, reject) => {
      if (this.failure) return reject(this.failure)
      this.#calls.set(call, ({ error, value }) => {
        this.#calls.delete(call)
        if (error === undefined) resolve(value)
        else reject((this.failure ??= new Error(`Worker ${this.name} failed at ${command}: ${error}`)))
      })
      this.#child.send({ call, command, args })
    })
    // Often it is awaited much later; until then `failure` reports it.
    answer.catch(() => {})
    return answer
  }
}

/** Starts a worker process for each of `members`, with one ledger between them. All end with the test. */
export const startCrew = async (members: ReadonlyArray<Settings & { readonly clockOffset?: number }>) => {
  const folder = mkdtempSync(join(tmpdir(), "idempotency-ledger-"))
  const path = join(folder, "ledger.jsonl")
  const ledger = new Ledger(path, "test")
  const workers = members.map(({ clockOffset = 0 }, index) => new Worker(`worker-${index}`, ledger, clockOffset))
  onTestFinished(async () => {
    await Promise.all(workers.map((worker) => worker.dismiss()))
    ledger.close()
    rmSync(folder, { recursive: true })
  })
  await Promise.all(workers.map((worker, index) => worker.open(path, members[index]!)))

  const living = () => workers.filter((worker) => !worker.isKilled)

  /** Waits until `count` lines of a type, from position `from` on, pass `test`, and gives those lines. */
  const waitFor = async <Type extends Line["type"]>(
    type: Type,
    { count = 1, from = 0, test }: { count?: number; from?: number; test?: (line: LineOf<Type>) => boolean } = {}
  ) => {
    let found: Array<LineOf<Type>> = []
    let position = from
    await waitUntil(`the ledger has ${count} such "${type}" lines`, () => {
      for (const { failure } of workers) if (failure) throw failure
      const fresh = ledger.read().slice(position)
      position += fresh.length
      found = found.concat(only(fresh, type).filter((line) => test?.(line) ?? true))
      return found.length >= count
    })
    return found
  }

  return {
    workers,
    ledger,
    living,
    waitFor,
    /** The position of the ledger's next line. */
    mark: () => ledger.read().length,
    /** Shuts the living workers down, and gives the whole ledger. */
    close: async () => {
      await Promise.all(living().map((worker) => worker.close()))
      return ledger.read()
    }
  }
}

export type Crew = Awaited<ReturnType<typeof startCrew>>
