import { only } from "../../src/testing/cluster/Log.js"
import type { Facts } from "./Facts.js"

const someGot = (tag: string, reason?: string) => (facts: Facts) =>
  facts.calls.some(({ got }) => got?._tag === tag && (reason === undefined || got.reason === reason))

const someReply = (operation: string, reply: string) => (facts: Facts) =>
  facts.answers.some((answer) => answer.operation._tag === operation && answer.reply._tag === reply)

const someLog = (text: string) => (facts: Facts) => only(facts.events, "Note").some((note) => note.text.includes(text))

const somePair =
  (test: (facts: Facts, ...pair: [Facts["runs"][number], Facts["runs"][number]]) => boolean) => (facts: Facts) =>
    [...facts.pairs()].some(([first, second]) => test(facts, first, second))

const someRun = (test: (run: Facts["runs"][number], facts: Facts) => boolean) => (facts: Facts) =>
  facts.runs.some((run) => test(run, facts))

/** The rare paths, each told from what can be seen. A simulation that misses one has proved less than it claims. */
export const branches: Record<string, (facts: Facts) => boolean> = {
  "a duplicate gives up with InFlight": someGot("InFlight"),
  "a claim fails with StorageError": someGot("StorageError"),
  "a key is reused": someGot("KeyReused"),
  "a result was too large to replay": someGot("ResultUnavailable"),
  "a run loses its key to a rival": someGot("ClaimLost", "taken"),
  "a run outlasts maxRun": someGot("ClaimLost", "maxRun"),
  "a Layer closes under a run": someGot("ClaimLost", "closed"),
  "a claim meets a lock": someReply("Claim", "Locked"),
  "a confirm meets a lock": someReply("Confirm", "Locked"),
  "a release meets a lock": someReply("Release", "Locked"),
  "a release fails": someReply("Release", "Failed"),
  "a confirm is refused": someReply("Confirm", "Taken"),
  "a confirm is retried in the background": someLog("retried in the background"),
  "a retried confirm is refused": someLog("Another worker took a key"),
  "a Layer closes with a confirm unsettled": someLog("closed before storage recorded"),
  "a final error is replayed": (facts) =>
    facts.calls.some((call) => call.got?._tag === "Declined" && !facts.runs.some((run) => run.call === call)),
  "a waiter gets the result": (facts) =>
    facts.calls.some(({ got, id, start }) =>
      facts.runs.some((run) => run.id === got?.run && run.attempt !== id && run.end!.at > start.at)
    ),
  "a worker replays its unconfirmed run from memory": (facts) =>
    facts.calls.some(({ end, got, id }) =>
      facts.runs.some(
        (run) => run.id === got?.run && run.attempt !== id && (run.claim?.confirmed?.index ?? Infinity) > end!.index
      )
    ),
  "a claim lands after its caller has left": (facts) =>
    facts.claims.some((claim) => claim.made.index > (facts.callOf(claim)?.end?.index ?? Infinity)),
  "a dead worker's confirm lands": someRun(
    ({ claim, worker }, facts) => (claim?.confirmed?.index ?? 0) > (facts.when("Crashed", worker)?.index ?? Infinity)
  ),
  "a renewal lands after its release": (facts) => {
    const released = new Set<string>()
    return only(facts.events, "Applied").some(({ operation: { _tag, owner }, reply }) => {
      if (_tag === "Release") released.add(owner)
      return (
        _tag === "Claim" &&
        reply._tag === "Accepted" &&
        released.has(owner) &&
        facts.runs.some(({ claim }) => claim?.owner === owner)
      )
    })
  },
  "a slow grant is checked again": someRun(
    (run, facts) => facts.toldAbout(run).filter(({ index }) => index < run.start.index).length > 1
  ),
  "a run outlives its first ttl by renewal": someRun(
    ({ claim, end, start }) => claim?.lapses.length === 0 && (end?.at ?? 0) > start.at + claim.ttl
  ),
  "a lapsed claim that nobody took is confirmed": someRun(
    (run, facts) => run.claim?.confirmed !== undefined && facts.lapsedBy(run, run.claim.confirmed.at)
  ),
  "a renewal finds the key taken": someRun(
    (run, facts) => run.interrupted === true && facts.toldAbout(run).some(({ reply }) => reply._tag === "Held")
  ),
  "an interrupted run finishes within its grace": someRun(
    ({ call, completed, end }) => completed && (call.interrupted?.at ?? Infinity) < end!.at
  ),
  "a grace runs out": someRun(
    ({ call, end, interrupted }, { limits }) =>
      interrupted === true && limits.grace > 0 && end!.at === (call.interrupted?.at ?? NaN) + limits.grace
  ),
  "a run finishes while its Layer closes": someRun(
    ({ claim, end, worker }, facts) =>
      claim?.confirmed !== undefined && (facts.when("Closing", worker)?.at ?? Infinity) < end!.at
  ),
  "a waiter is interrupted": (facts) =>
    facts.calls.some((call) => call.got?._tag === "Interrupted" && !facts.runs.some((run) => run.call === call)),
  "a waiter runs after a failure": somePair(
    (_, first, second) => first.script.ends === "fail" && second.call.start.index < (first.end?.index ?? 0)
  ),
  "a crashed worker's key is taken over": somePair(
    (facts, first) => first.end === undefined && facts.when("Crashed", first.worker) !== undefined
  ),
  "a frozen run overlaps its successor": somePair(
    (facts, first, second) =>
      (first.end?.index ?? 0) > second.start.index && facts.frozen(first.worker, second.start.at, second.start.at)
  ),
  "a key runs again after its retention": somePair(
    (_, first, second) => first.claim?.confirmed !== undefined && second.claim?.confirmed !== undefined
  )
}
