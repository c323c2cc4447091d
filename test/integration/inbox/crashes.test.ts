import { Effect, Fiber } from "effect"
import { spawn } from "node:child_process"
import { once } from "node:events"
import { createInterface } from "node:readline"
import { fileURLToPath } from "node:url"
import { afterAll, beforeAll, describe, expect, it } from "vitest"
import { type Server, startPostgres } from "../../../scripts/servers/index.js"
import { entries as ways } from "../../tiers/inbox/contract.js"
import { eventually, makeGate, scenarioOn, type World } from "../../tiers/inbox/harness.js"

let postgres: Server
beforeAll(async () => void (postgres = await startPostgres()))
afterAll(() => postgres.stop())
const scenario = scenarioOn(() => postgres.url)

const script = fileURLToPath(new URL("workerProcess.ts", import.meta.url))

/** A worker process that is connected, and handles its messages on `go`. */
const start = ({ name, url }: World, form: string, stopAt: string, ids: Array<string>) =>
  Effect.gen(function* () {
    const child = spawn(process.execPath, ["--import", "tsx", script, url, name, form, stopAt, ...ids], {
      stdio: ["pipe", "pipe", "inherit"]
    })
    const closed = once(child, "close")
    const ended = Effect.promise(() => closed)
    const kill = Effect.zipRight(
      Effect.sync(() => child.kill("SIGKILL")),
      ended
    )
    yield* Effect.addFinalizer(() => kill)
    const lines = createInterface(child.stdout)[Symbol.asyncIterator]()
    const says = (word: string) => Effect.promise(async () => expect((await lines.next()).value).toBe(word))
    yield* says("ready")
    return { go: Effect.sync(() => child.stdin.write("go")), stopped: says("stopped"), kill, ended }
  })

const stateOf = ({ entries, markers, name, observe }: World) =>
  Effect.all({
    entries,
    markers: Effect.map(markers, (keys) => keys.length),
    outbox: Effect.map(observe(`SELECT payload FROM ${name}_out ORDER BY 1`), (rows) => rows.map((row) => row.payload))
  })

const doneOnce = (ids: Array<string>) => ({
  entries: ids,
  markers: ids.length,
  outbox: ids.flatMap((id) => [`"${id} billed"`, `"${id} booked"`])
})

describe.each([
  ["single", ["a"]],
  ["batch", ["a", "b", "c"]]
])("a worker process (%s)", (form, ids) => {
  it.each(["after the write", "before the commit", "after the commit"])(
    "killed %s leaves one business row, one marker and one set of outbox rows",
    (point) =>
      scenario(function* (world) {
        const [victim, heir] = yield* Effect.all([start(world, form, point, ids), start(world, form, "", ids)], {
          concurrency: 2
        })
        yield* victim.go
        yield* victim.stopped
        expect(yield* victim.kill).toEqual([null, "SIGKILL"])
        expect(yield* stateOf(world)).toEqual(doneOnce(point === "after the commit" ? ids : []))
        // The heir waits a minute at most, far less than claimTtl: the key is free because the connection ended.
        yield* heir.go
        expect(yield* heir.ended).toEqual([0, null])
        expect(yield* stateOf(world)).toEqual(doneOnce(ids))
      })()
  )

  it(
    "killed while Postgres is committing leaves the same",
    scenario(function* (world) {
      const resume = yield* world.stallCommits
      const [victim, heir] = yield* Effect.replicateEffect(start(world, form, "", ids), 2, { concurrency: 2 })
      yield* victim.go
      yield* world.blockedOn("Lock")
      yield* victim.kill
      yield* heir.go
      yield* resume
      expect(yield* heir.ended).toEqual([0, null])
      expect(yield* stateOf(world)).toEqual(doneOnce(ids))
    })
  )
})

it(
  "one key 100 times at once from four processes takes effect once",
  scenario(function* (world) {
    const copies = Array.from({ length: 25 }, () => "a")
    const forms = ["single", "single", "single", "batch"]
    const workers = yield* Effect.forEach(forms, (form) => start(world, form, "", copies), { concurrency: 4 })
    yield* Effect.forEach(workers, ({ go }) => go)
    for (const { ended } of workers) expect(yield* ended).toEqual([0, null])
    expect(yield* stateOf(world)).toEqual(doneOnce(["a"]))
  })
)

it(
  "a Postgres that is killed mid-handler keeps what had committed, and fails the open run",
  scenario(function* ({ entries, name, observe, write }) {
    const deliver = (key: string, then: Effect.Effect<void> = Effect.void) =>
      ways.inbox(key, Effect.zipRight(write(key), then), { name })
    yield* deliver("committed")
    const gate = makeGate()
    const open = yield* Effect.fork(Effect.flip(deliver("open", gate.pass)))
    yield* gate.reached
    yield* Effect.promise(postgres.restart)
    yield* gate.open
    expect(yield* Fiber.join(open)).toMatchObject({ _tag: "StorageError", operation: "commit" })
    yield* eventually(Effect.isSuccess(observe("SELECT")))
    yield* Effect.retry(Effect.all([deliver("committed"), deliver("open")]), { times: 5 })
    expect(yield* entries).toEqual(["committed", "open"])
  })
)
