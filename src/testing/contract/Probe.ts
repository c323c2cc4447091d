import * as Effect from "effect/Effect"
import type * as Scope from "effect/Scope"
import { randomUUID } from "node:crypto"
import { inspect, isDeepStrictEqual } from "node:util"
import type { Backend, Claim, Confirm, Operation, Release, Reply, StoredRecord } from "../../core/Backend.js"

export type Step<A = void> = Effect.Effect<A, unknown>

/** A rule of the contract, and the steps that try it. */
export type Rules = Readonly<Record<string, (probe: Probe) => Effect.fn.Return<void, unknown, Scope.Scope>>>

// Whatever must stay alive gets hours, and whatever must lapse is waited out: a slow machine fails neither.
export const hour = 3_600_000
export const brief = 20
export const lapse: Step = Effect.sleep(3 * brief)

const lockedTries = 500

/** A backend under test, with keys that no other run uses. */
export class Probe {
  readonly id: string = randomUUID()
  readonly prefix: string = `idempotency:effect:${this.id}:`
  readonly key: string = `${this.prefix}key`

  constructor(readonly backend: Backend) {}

  claim(owner: string, fields: Partial<Claim> = {}): Claim {
    return { _tag: "Claim", key: this.key, owner, holder: "holder", fingerprint: undefined, ttl: hour, ...fields }
  }

  confirm(owner: string, fields: Partial<Confirm> = {}): Confirm {
    return { _tag: "Confirm", key: this.key, owner, fingerprint: undefined, outcome: "", retention: hour, ...fields }
  }

  release(owner: string, key: string = this.key): Release {
    return { _tag: "Release", key, owner }
  }

  /** Sends as the guard does: a batch never mixes lanes or passes the store's size, and what is put off is sent again. */
  send(operations: ReadonlyArray<Operation>): Step<ReadonlyArray<Reply>> {
    const { lane = () => "", size = 256 } = this.backend.batching ?? {}
    return Effect.gen(this, function* () {
      const replies: Array<Reply> = []
      let left = operations.map((operation, index) => ({ operation, index }))
      for (let locked = 0; left.length > 0;) {
        const first = lane(left[0]!.operation.key)
        const batch = left.filter(({ operation }) => lane(operation.key) === first).slice(0, size)
        const sent = this.backend.execute(batch.map(({ operation }) => operation))
        const answers = Effect.isEffect(sent) ? yield* sent : sent
        same("the number of replies", answers.length, batch.length)
        answers.forEach((answer, at) => {
          if (answer._tag === "Failed") throw new Error("An operation failed", { cause: answer.cause })
          if (answer._tag !== "Locked" && answer._tag !== "Postponed") replies[batch[at]!.index] = answer
        })
        left = left.filter(({ index }) => replies[index] === undefined)
        if (answers.every((answer) => answer._tag === "Locked")) {
          holds("a key stops being locked", ++locked < lockedTries)
          yield* Effect.sleep(brief)
        }
      }
      return replies
    })
  }

  /** Sends one operation, and demands a reply with these fields. */
  expect<Tag extends Reply["_tag"]>(
    operation: Operation,
    tag: Tag,
    fields: Partial<Extract<Reply, { _tag: Tag }>> = {}
  ): Step<Extract<Reply, { _tag: Tag }>> {
    return Effect.map(this.send([operation]), ([reply]) => {
      has(`the reply to ${operation.owner}'s ${operation._tag}`, reply, { _tag: tag, ...fields })
      return reply as Extract<Reply, { _tag: Tag }>
    })
  }

  accept(...operations: ReadonlyArray<Operation>): Step {
    return Effect.forEach(operations, (operation) => this.expect(operation, "Accepted"), { discard: true })
  }

  /** Sends each operation in a call of its own, all at once. */
  race(operations: ReadonlyArray<Operation>): Step<ReadonlyArray<Reply>> {
    const each = Effect.forEach(operations, (operation) => this.send([operation]), { concurrency: "unbounded" })
    return Effect.map(each, (replies) => replies.flat())
  }

  list(prefix: string = this.prefix): Step<ReadonlyArray<StoredRecord>> {
    return Effect.gen(this, function* () {
      const found = new Map<string, StoredRecord>()
      let cursor: string | undefined
      do {
        const page = yield* this.backend.list({ prefix, state: undefined, cursor })
        for (const record of page.records) found.set(record.key, record)
        cursor = page.cursor
      } while (cursor !== undefined)
      return [...found.keys()].sort().map((key) => found.get(key)!)
    })
  }

  cleanUp(): Step {
    return Effect.flatMap(this.list(), (records) =>
      Effect.forEach(records, ({ key }) => this.backend.forget(key, true), { concurrency: 8, discard: true })
    )
  }
}

const show = (value: unknown): string => inspect(value, { breakLength: Infinity, maxStringLength: 200 })

export const same = (what: string, actual: unknown, expected: unknown): void => {
  if (!isDeepStrictEqual(actual, expected))
    throw new Error(`Expected ${what} to be ${show(expected)}, not ${show(actual)}`)
}

export const has = (what: string, actual: object | undefined, fields: object): void => {
  const picked = actual && Object.fromEntries(Object.keys(fields).map((name) => [name, Reflect.get(actual, name)]))
  same(what, picked, fields)
}

export const holds = (what: string, condition: boolean): void => {
  if (!condition) throw new Error(`Expected that ${what}`)
}

export const count = (replies: ReadonlyArray<Reply>, tag: Reply["_tag"]): number =>
  replies.filter((reply) => reply._tag === tag).length
