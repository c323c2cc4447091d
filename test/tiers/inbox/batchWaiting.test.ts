import { Clock, Effect, Fiber, TestClock, TestContext } from "effect"
import * as Inbox from "effect-idempotency/inbox"
import { describe, expect, it } from "vitest"
import { eventually, ids, makeGate, messages, tags, type World } from "./harness.js"
import { scenario } from "./scenario.js"

const writing = ({ name, write }: World, list: Array<string>, options: object = {}) =>
  Inbox.batch((unseen: ReadonlyArray<{ id: string }>) => write(...unseen.map(({ id }) => id)), { name, ...options })(
    messages(...list)
  )

/** Keeps a batch open on a worker of its own. */
const holdOpen = ({ name, worker }: World, list: Array<string>) =>
  Effect.gen(function* () {
    const gate = makeGate()
    const other = yield* worker()
    const batch = Inbox.batch(() => gate.pass, { name, grace: "0 millis" })
    const holder = yield* Effect.fork(other(batch(messages(...list))))
    yield* gate.reached
    return { commit: Effect.zipRight(gate.open, Fiber.join(holder)), rollBack: Fiber.interrupt(holder) }
  })

describe("Inbox.batch behind another open batch", () => {
  it.each([64, 65, 1000])("commits free messages together before it waits for %i in flight", (size) =>
    scenario(function* (world) {
      const held = ids(size)
      const holder = yield* holdOpen(world, held)
      const list = ["first", ...held.toSpliced(30, 0, "middle"), "last", held[0]]
      const running = yield* Effect.fork(writing(world, list, { wait: "1 hour" }))
      yield* world.waiting(1)
      expect(yield* world.entries).toEqual(["first", "last", "middle"])
      expect(yield* world.observe(`SELECT DISTINCT xmin::text FROM ${world.ledger}`)).toHaveLength(size < 999 ? 1 : 2)
      yield* holder.commit
      expect(tags(yield* Fiber.join(running))).toEqual(list.map(() => "ok"))
      expect(yield* world.entries).toEqual(["first", "last", "middle"])
      expect(yield* world.counted("in_flight")).toBe(size + 1)
    })()
  )

  it(
    "goes on as soon as a run in its own process settles, with no time passing",
    scenario(function* (world) {
      yield* Effect.gen(function* () {
        const [own, gate] = [yield* world.worker({ timeout: "1 day", sweepInterval: "1 day" }), makeGate()]
        const holder = yield* Effect.fork(own(Inbox.batch(() => gate.pass, { name: world.name })(messages("a", "b"))))
        yield* gate.reached
        const running = yield* Effect.fork(own(writing(world, ["a", "b", "c"])))
        yield* Effect.withClock(world.waiting(1), Clock.make())
        yield* Effect.zipRight(gate.open, Fiber.join(holder))
        expect(tags(yield* Fiber.join(running))).toEqual(["ok", "ok", "ok"])
      }).pipe(Effect.provide(TestContext.TestContext))
    })
  )

  it(
    "gives all the messages in flight one deadline",
    scenario(function* (world) {
      const held = ids(200)
      const holder = yield* holdOpen(world, held)
      yield* Effect.gen(function* () {
        const waiter = yield* world.worker({ timeout: "1 day", sweepInterval: "1 day" })
        const running = yield* Effect.fork(waiter(writing(world, [...held, "free", ...held], { wait: "10 seconds" })))
        yield* Effect.withClock(world.waiting(1), Clock.make())
        yield* TestClock.adjust("10 seconds")
        const inFlight = held.map(() => "InFlight")
        expect(tags(yield* Fiber.join(running))).toEqual([...inFlight, "ok", ...inFlight])
      }).pipe(Effect.provide(TestContext.TestContext))
      yield* holder.commit
    })
  )

  it(
    "runs the messages of a holder that fails while another stays open",
    scenario(function* (world) {
      const [frozen, failing] = [ids(150, "a"), ids(150, "b")]
      const stays = yield* holdOpen(world, frozen)
      const goes = yield* holdOpen(world, failing)
      const running = yield* Effect.fork(writing(world, [...frozen, ...failing], { wait: "1 hour" }))
      yield* world.waiting(1)
      yield* goes.rollBack
      yield* eventually(Effect.map(world.entries, (entries) => entries.length === failing.length))
      yield* stays.commit
      expect(new Set(tags(yield* Fiber.join(running)))).toEqual(new Set(["ok"]))
      expect(yield* world.entries).toEqual(failing)
    })
  )

  it(
    "finds lapsed keys in flight too",
    scenario(function* (world) {
      const held = ids(100)
      yield* writing(world, held, { retention: "1 millis" })
      yield* world.observe("SELECT pg_sleep(0.01)")
      const holder = yield* holdOpen(world, held)
      const exits = yield* writing(world, [...held, "free"], { wait: "0 millis" })
      expect(tags(exits)).toEqual([...held.map(() => "InFlight"), "ok"])
      yield* holder.commit
    })
  )
})

it(
  "a claim is tried again when Postgres reports its lock timeout as a cancellation",
  scenario(function* (world) {
    const { name } = world
    yield* world.observe(`CREATE SEQUENCE ${name}_tries;
      CREATE FUNCTION ${name}_cancel() RETURNS trigger LANGUAGE plpgsql AS
      $$ BEGIN IF nextval('${name}_tries') = 1 THEN RAISE query_canceled; END IF; RETURN NULL; END $$;
      CREATE TRIGGER cancel BEFORE INSERT ON ${name} EXECUTE FUNCTION ${name}_cancel()`)
    expect(tags(yield* writing(world, ["a", "b"]))).toEqual(["ok", "ok"])
    expect(yield* world.entries).toEqual(["a", "b"])
  })
)
