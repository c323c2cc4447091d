import type * as Exit from "effect/Exit"
import type { Operation, Reply } from "../../core/Backend.js"
import type { NextStep } from "../../core/Errors.js"
import type { StorageFault } from "../faults.js"

/** What a worker can be seen to do or suffer. `attempt` numbers the deliveries of a run, from 1. */
export type Happening =
  | { readonly _tag: "Delivered"; readonly attempt: number; readonly message: number }
  | { readonly _tag: "Interrupted"; readonly attempt: number }
  | {
      readonly _tag: "Finished"
      readonly attempt: number
      readonly message: number
      readonly exit: Exit.Exit<unknown, unknown>
      readonly next: NextStep | "lost"
    }
  | { readonly _tag: "Effect"; readonly attempt: number; readonly name: string; readonly key: string | undefined }
  | { readonly _tag: "Crashed" | "Frozen" | "Thawed" | "Closing" | "Closed" }
  | { readonly _tag: "Sent"; readonly operation: Operation }
  | { readonly _tag: "Faulted"; readonly operation: Operation; readonly fault: StorageFault }
  | { readonly _tag: "Applied" | "Answered"; readonly operation: Operation; readonly reply: Reply }
  | { readonly _tag: "Note"; readonly text: string }

/** Where an event stands in a run. */
interface Stamp {
  /** Its place in the log, which orders the events of one instant. */
  readonly index: number
  /** Milliseconds since the run began. */
  readonly at: number
  /** Numbers the worker processes, from 1. A replacement gets a new number. */
  readonly worker: number
}

export type Event<Tag extends Happening["_tag"] = Happening["_tag"]> = Happening & Stamp & { readonly _tag: Tag }

/** The record of one run, which is all that a checker sees. */
export class Log {
  readonly events: Array<Event> = []
  readonly #start: number
  #sealed = false

  constructor(private readonly clock: () => number) {
    this.#start = clock()
  }

  add(worker: number, happening: Happening): Event {
    const event = Object.assign(happening, { index: this.events.length, at: this.clock() - this.#start, worker })
    if (!this.#sealed) this.events.push(event)
    return event
  }

  /** What happens while a run is cleared away is no part of it. */
  seal(): void {
    this.#sealed = true
  }
}

export const only = <Tag extends Happening["_tag"]>(events: ReadonlyArray<Event>, tag: Tag): Array<Event<Tag>> =>
  events.filter((event): event is Event<Tag> => event._tag === tag)
