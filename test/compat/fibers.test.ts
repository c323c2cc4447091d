import { expect, it } from "@effect/vitest"
import { Effect, Exit, Fiber, FiberRef, FiberRefs, Option, RuntimeFlags } from "effect"
import { andThen } from "../../src/compat/andThen.js"
import { forkStandIn, handBack } from "../../src/compat/fibers.js"

const current = () => Option.getOrThrow(Fiber.getCurrentFiber())

it.effect("a fiber keeps its FiberRefs in _fiberRefs, and its flags in currentRuntimeFlags", () =>
  Effect.gen(function* () {
    const ref = FiberRef.unsafeMake("initial")
    yield* FiberRef.set(ref, "set")
    const inside = current() as ReturnType<typeof current> & {
      _fiberRefs: FiberRefs.FiberRefs
      currentRuntimeFlags: number
    }
    const kept = inside._fiberRefs
    expect(FiberRefs.getOrDefault(kept, ref), "src/compat/fibers.ts reads _fiberRefs").toBe("set")
    expect(kept.locals.get(ref)?.[0], "it expects [fiber id, value], newest first").toEqual([inside.id(), "set"])
    yield* FiberRef.set(ref, "again")
    expect(inside._fiberRefs, "it expects a write to replace the FiberRefs, and not change them").not.toBe(kept)
    const flags = yield* Effect.uninterruptible(Effect.sync(() => inside.currentRuntimeFlags))
    expect(flags, "it reads currentRuntimeFlags").toBe(
      RuntimeFlags.disable(yield* Effect.getRuntimeFlags, RuntimeFlags.Interruption)
    )
  })
)

it.effect("a stand-in starts at once with its own value of one FiberRef, and hands back only its changes", () =>
  Effect.gen(function* () {
    const [own, shared] = [FiberRef.unsafeMake("caller's"), FiberRef.unsafeMake(1)]
    const work = Effect.zipLeft(FiberRef.get(own), FiberRef.set(shared, 2))
    const standIn = forkStandIn(current(), current().currentContext, own, "stand-in's", work)
    const ended = standIn.fiber.unsafePoll()
    expect(ended, "src/compat/fibers.ts expects Runtime.runFork to run up to the first wait").not.toBeNull()
    expect(yield* handBack(standIn, ended!)).toEqual(Exit.succeed("stand-in's"))
    expect([yield* FiberRef.get(own), yield* FiberRef.get(shared)]).toEqual(["caller's", 2])
  })
)

it("only a finished success has the tag Success", () => {
  const seen: Array<string> = []
  const effects = {
    exit: Exit.succeed(1),
    failure: Exit.fail(1),
    lazy: Effect.sync(() => 1),
    mapped: Effect.map(Effect.succeed(1), (one) => one)
  }
  for (const [name, effect] of Object.entries(effects))
    andThen<number, number, never, number, never, never>(effect, () => Exit.succeed(seen.push(name)))
  expect(seen, "src/compat/andThen.ts tells a finished Effect by its _tag").toEqual(["exit"])
})
