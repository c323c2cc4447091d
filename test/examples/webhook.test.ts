import { HttpApp } from "@effect/platform"
import { Effect, Redacted } from "effect"
import { execFile } from "node:child_process"
import { promisify } from "node:util"
import { expect, it } from "vitest"
import { receiver } from "../../examples/webhook/receiver.js"
import { sign } from "../../examples/webhook/signature.js"
import { query, type World } from "../tiers/inbox/harness.js"
import { scenario, urlWith } from "../tiers/inbox/scenario.js"

const secret = Redacted.make("shared with the sender")
const event = Buffer.from(JSON.stringify({ id: "evt-1", account: "ann", cents: 500 }))
const now = () => Math.floor(Date.now() / 1000)

/** The receiver, on a schema of its own that has no `credits` table yet. */
const open = ({ name, observe, worker }: World) =>
  Effect.gen(function* () {
    yield* observe(`CREATE SCHEMA ${name}`)
    const provide = yield* worker({}, urlWith(`search_path=${name}`))
    const handle = HttpApp.toWebHandlerRuntime(yield* provide(Effect.runtime()))(receiver(secret))
    return {
      createTable: provide(query("CREATE TABLE credits (account text, cents integer)")),
      credits: provide(query("SELECT * FROM credits")),
      post: (body: Buffer, headers: Record<string, string> = sign(secret, body, now())) =>
        Effect.promise(() => handle(new Request("http://localhost/webhook", { method: "POST", body, headers }))).pipe(
          Effect.map(({ status }) => status)
        )
    }
  })

it(
  "the receiver refuses what is unsigned, altered, stale or malformed, without using up the id",
  scenario(function* (world) {
    const { createTable, credits, post } = yield* open(world)
    yield* createTable
    const good = sign(secret, event, now())
    const forgeries = [
      post(event, {}),
      post(event, { ...good, signature: "" }),
      post(event, { ...good, signature: "not hex" }),
      post(event, { ...good, "signature-time": String(now() + 100) }),
      post(event, sign(Redacted.make("a guess"), event, now())),
      post(event, sign(secret, event, now() - 3600)),
      post(event, sign(secret, event, Number.NaN)),
      post(Buffer.from(event.toString().replace("500", "900")), good)
    ]
    expect(yield* Effect.all(forgeries)).toEqual(forgeries.map(() => 401))
    for (const body of ["{", '{"id":"evt-1"}', '{"id":"","account":"ann","cents":1}'])
      expect(yield* post(Buffer.from(body))).toBe(400)
    expect(yield* credits).toEqual([])
    expect(yield* post(event)).toBe(204)
    expect(yield* credits).toEqual([{ account: "ann", cents: 500 }])
  })
)

it(
  "the receiver answers 500 when its write fails, and credits the retries once",
  scenario(function* (world) {
    const { createTable, credits, post } = yield* open(world)
    expect(yield* post(event)).toBe(500)
    yield* createTable
    expect(yield* Effect.replicateEffect(post(event), 3, { concurrency: 3 })).toEqual([204, 204, 204])
    expect(yield* credits).toHaveLength(1)
  })
)

it("the webhook example credits each event once", async () => {
  const { stdout } = await promisify(execFile)(process.execPath, ["--import", "tsx", "examples/webhook/main.ts"])
  expect(stdout.trim().split("\n").slice(-5)).toEqual([
    "A forged evt-1: 401",
    "The real evt-1, three times at once: 204 204 204",
    "evt-2: 204",
    "evt-1 again: 204",
    "Credits: 500 + 250"
  ])
})
