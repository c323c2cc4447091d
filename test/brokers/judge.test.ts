import { Cause, Duration, FiberId, Schema } from "effect"
import { ClaimLost, InFlight, InvalidKey, KeyReused, ResultUnavailable, StorageError } from "effect-idempotency"
import { describe, expect, it } from "vitest"
import { judge, reasonOf } from "../../src/brokers/consumer/judge.js"
import { codecOf } from "../../src/guard/codec.js"

class Declined extends Schema.TaggedError<Declined>()("Declined", {}) {}

const key = "k"
const inFlight = (millis = 2000) => new InFlight({ key, retryAfter: Duration.millis(millis) })
const storage = (operation: "claim" | "commit") => new StorageError({ key, operation, detail: "down" })
const finding = (cause: Cause.Cause<unknown>, handlerRan: boolean) =>
  judge(cause, handlerRan, codecOf("failure", Declined))

describe("what an error means for a message", () => {
  it.each([
    // The error; its meaning before the handler has started; and after, when it may be an inner guard's.
    [inFlight(), "Blocked", "Blocked"],
    [storage("claim"), "Outage", "Outage"],
    [storage("commit"), "Failed", "Failed"],
    [new ClaimLost({ key, reason: "taken" }), "Blocked", "Blocked"],
    [new ClaimLost({ key, reason: "closed" }), "Blocked", "Blocked"],
    [new ClaimLost({ key, reason: "maxRun" }), "Failed", "Failed"],
    [new ResultUnavailable({ key, reason: "notStored" }), "Processed", "Failed"],
    [new ResultUnavailable({ key, reason: "unreadable" }), "Hopeless", "Failed"],
    [new KeyReused({ key }), "Hopeless", "Failed"],
    [new InvalidKey({ key, part: "key", problem: "is empty" }), "Hopeless", "Failed"],
    [new Declined(), "Hopeless", "Hopeless"],
    [{ _tag: "ResultUnavailable", next: "ack" }, "Failed", "Failed"]
  ])("%s", (error, before, after) => {
    expect([false, true].map((ran) => finding(Cause.fail(error), ran)._tag)).toEqual([before, after])
  })

  it("counts a failure or a defect that comes beside an obstacle or a final error", () => {
    for (const excuse of [Cause.fail<unknown>(inFlight()), Cause.fail<unknown>(new Declined())]) {
      expect(finding(Cause.parallel(excuse, Cause.fail("other")), true)._tag).toBe("Failed")
      expect(finding(Cause.sequential(excuse, Cause.die("bug")), true)._tag).toBe("Failed")
      expect(finding(Cause.parallel(excuse, Cause.interrupt(FiberId.none)), true)._tag).not.toBe("Failed")
    }
  })

  it("neither spins on a claim that is about to lapse, nor sleeps through a long one", () => {
    const delays = [1, 2000, 300_000].map((millis) => finding(Cause.fail(inFlight(millis)), false))
    expect(delays).toMatchObject([{ delay: 250 }, { delay: 2000 }, { delay: 30_000 }])
  })
})

it("gives a reason that fits a header, with the error's own cause", () => {
  expect(reasonOf(Cause.fail(new Error("query\r\nfailed", { cause: new Error("no such table") })))).toBe(
    "Error: query failed (no such table)"
  )
  const long = reasonOf(Cause.fail("😀".repeat(100_000)))
  expect([long.length, long.isWellFormed()]).toEqual([1000, true])
})
