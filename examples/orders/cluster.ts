import { type ChildProcess, fork } from "node:child_process"
import { once } from "node:events"
import type { Name, Servers } from "./messages.js"

/** What a process is told to be. */
export interface Role {
  readonly name: Name
  readonly job: "service" | "relay"
  readonly inbox: boolean
  readonly servers: Servers
}

/** A process that is started again whenever it ends, as an orchestrator would. */
export class Supervised {
  readonly role: Role
  #child!: ChildProcess
  #ready = false
  #stopped = false
  #failedStarts = 0

  constructor(role: Role) {
    this.role = role
    this.#start()
  }

  get isReady(): boolean {
    return this.#ready
  }

  /** Throws if it keeps ending before it is ready. */
  checkStarts(): void {
    if (this.#failedStarts >= 5) throw new Error(`The ${this.role.name} ${this.role.job} does not start`)
  }

  /** Resolves to whether it was this SIGKILL that ended it. */
  async kill(): Promise<boolean> {
    const child = this.#child
    const exit = once(child, "exit")
    return child.kill("SIGKILL") && (await exit)[1] === "SIGKILL"
  }

  async stop(): Promise<void> {
    this.#stopped = true
    await this.kill()
  }

  #start(): void {
    this.#child = fork(new URL("process.ts", import.meta.url), [JSON.stringify(this.role)], {
      execArgv: ["--import", "tsx"]
    })
    this.#child.once("message", () => (this.#ready = true))
    this.#child.once("exit", () => {
      this.#failedStarts = this.#ready ? 0 : this.#failedStarts + 1
      this.#ready = false
      if (!this.#stopped) this.#start()
    })
  }
}
