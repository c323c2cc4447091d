import * as Arr from "effect/Array"
import { brief, count, has, holds, hour, lapse, type Rules, same } from "./Probe.js"

const rivals = Arr.makeBy(20, (index) => `rival${index}`)
const awkwardText = [
  "'; DROP TABLE x; --",
  '"\\',
  "{a,b}",
  "NULL",
  "$1 %s _ * ? [a]",
  " \t\r\n ",
  "é日本語😀",
  "\u0001|"
]

/** Claim, confirm and release. */
export const operationRules: Rules = {
  *"a claim keeps other owners out, and tells them its fingerprint and times"(probe) {
    yield* probe.accept(probe.claim("a", { fingerprint: "first" }))
    yield* lapse
    const { age, expiresIn } = yield* probe.expect(probe.claim("b", { fingerprint: "second" }), "Held", {
      fingerprint: "first"
    })
    holds(`age (${age}) counts milliseconds since the claim`, age >= brief && age < hour / 2)
    holds(`expiresIn (${expiresIn}) counts milliseconds to its lapse`, expiresIn > hour / 2 && expiresIn < hour)
  },

  *"a refused claim changes nothing"(probe) {
    yield* probe.accept(probe.claim("a"))
    yield* probe.expect(probe.claim("b", { ttl: 1, fingerprint: "second" }), "Held")
    yield* lapse
    yield* probe.expect(probe.claim("c"), "Held", { fingerprint: undefined })
    yield* probe.accept(probe.confirm("a"))
  },

  *"of many claims at once, one wins: on a free key, a lapsed claim and a lapsed retention"(probe) {
    for (const before of [[], [probe.claim("a", { ttl: brief })], [probe.confirm("a", { retention: brief })]]) {
      yield* probe.accept(...before)
      yield* lapse
      const replies = yield* probe.race(rivals.map((owner) => probe.claim(owner)))
      same("the winners and losers", [count(replies, "Accepted"), count(replies, "Held")], [1, rivals.length - 1])
      yield* probe.accept(probe.release(rivals[replies.findIndex((reply) => reply._tag === "Accepted")]!))
    }
  },

  *"of many claims of one key in one batch, one wins"(probe) {
    const replies = yield* probe.send(rivals.map((owner) => probe.claim(owner)))
    same("the winners and losers", [count(replies, "Accepted"), count(replies, "Held")], [1, rivals.length - 1])
  },

  *"the owner's claim, sent again, is extended and keeps its age"(probe) {
    yield* probe.accept(probe.claim("a"))
    const before = yield* probe.backend.inspect(probe.key)
    yield* lapse
    yield* probe.accept(probe.claim("a", { ttl: 3 * hour }))
    const { expiresIn } = yield* probe.expect(probe.claim("b"), "Held")
    holds(`the renewal moved expiresIn (${expiresIn})`, expiresIn > 2 * hour)
    has("the renewed record", yield* probe.backend.inspect(probe.key), { since: before?.since })
  },

  *"a lapsed claim can be taken, and its old owner can then neither renew, release nor confirm"(probe) {
    yield* probe.accept(probe.claim("a", { ttl: brief, fingerprint: "first" }))
    yield* lapse
    yield* probe.accept(probe.claim("b"))
    yield* probe.expect(probe.claim("a"), "Held", { fingerprint: undefined })
    yield* probe.accept(probe.release("a"))
    yield* probe.expect(probe.confirm("a", { outcome: "1" }), "Taken")
    yield* probe.expect(probe.claim("c"), "Held")
    yield* probe.accept(probe.confirm("b", { outcome: "2" }))
    yield* probe.expect(probe.confirm("a", { outcome: "1" }), "Taken")
    yield* probe.expect(probe.claim("c"), "Processed", { outcome: "2" })
  },

  *"a lapsed claim that nobody holds can be confirmed, by any owner"(probe) {
    for (const owner of ["a", "b"]) {
      const key = probe.prefix + owner
      yield* probe.accept(probe.claim("a", { key, ttl: brief }))
      yield* lapse
      yield* probe.accept(probe.confirm(owner, { key, outcome: "1", fingerprint: "print" }))
      yield* probe.expect(probe.claim("c", { key }), "Processed", { outcome: "1", fingerprint: "print" })
    }
  },

  *"a late confirm that races new claims either wins or is refused"(probe) {
    const keys = Arr.makeBy(12, (index) => probe.prefix + index)
    yield* probe.send(keys.map((key) => probe.claim("a", { key, ttl: brief })))
    yield* lapse
    for (const [index, key] of keys.entries()) {
      const racers = [probe.confirm("a", { key }), probe.claim("b", { key }), probe.claim("c", { key })]
      const ordered = Arr.rotate(racers, index)
      const replies = yield* probe.race(ordered)
      same("the number of winners", count(replies, "Accepted"), 1)
      const confirmed = replies[ordered.indexOf(racers[0]!)]!._tag === "Accepted"
      yield* probe.expect(probe.claim("d", { key }), confirmed ? "Processed" : "Held")
    }
  },

  *"a processed key stays so through its owner's late claim, release and second confirm"(probe) {
    const stored = { outcome: "1", fingerprint: "print" }
    yield* probe.accept(probe.claim("a", { fingerprint: "print" }), probe.confirm("a", stored))
    yield* probe.expect(probe.claim("a", { ttl: 1 }), "Processed", stored)
    yield* probe.accept(probe.release("a"), probe.confirm("a", { outcome: "2", retention: 1 }))
    yield* lapse
    yield* probe.expect(probe.claim("b"), "Processed", stored)
  },

  *"only the owner's release frees a key, and it is safe to send twice"(probe) {
    yield* probe.accept(probe.release("a"), probe.claim("ab"), probe.release("a"), probe.release("abc"))
    yield* probe.expect(probe.claim("b"), "Held")
    yield* probe.accept(probe.release("ab"), probe.claim("b"), probe.release("ab"))
    yield* probe.expect(probe.claim("c"), "Held")
  },

  *"a processed key lasts for its retention, whatever its claim's ttl"(probe) {
    const retentions = [brief, hour, 36_500 * 24 * hour, Infinity]
    for (const retention of retentions) {
      const key = probe.prefix + retention
      const ttl = retention === brief ? hour : brief
      yield* probe.accept(probe.claim("a", { key, ttl }), probe.confirm("a", { key, retention }))
    }
    yield* lapse
    for (const retention of retentions) {
      const key = probe.prefix + retention
      yield* probe.expect(probe.claim("b", { key }), retention === brief ? "Accepted" : "Processed")
    }
  },

  *"a mixed batch gets each reply in its own place"(probe) {
    const keys = Arr.makeBy(90, (index) => `${probe.prefix}${(index * 37) % 90}`)
    const setUp = keys.map(
      (key, index) =>
        [probe.claim("a", { key }), probe.confirm("a", { key, outcome: key }), probe.release("a", key)][index % 3]!
    )
    yield* probe.send(setUp)
    const replies = yield* probe.send(
      keys.map((key, index) => (index % 2 === 0 ? probe.claim("b", { key }) : probe.confirm("b", { key })))
    )
    keys.forEach((key, index) => {
      const toClaim = [{ _tag: "Held" }, { _tag: "Processed", outcome: key }, { _tag: "Accepted" }][index % 3]!
      const toConfirm = { _tag: index % 3 === 2 ? "Accepted" : "Taken" }
      has(`reply ${index}`, replies[index], index % 2 === 0 ? toClaim : toConfirm)
    })
  },

  *"outcomes come back unchanged, from empty to a mebibyte"(probe) {
    const json = ["[]", '{"b":1, "a":2}', "12345678901234567890.10", '"\\u0000\\ud800"', "null", "!?"]
    for (const [index, outcome] of ["", ...json, ...awkwardText, "x".repeat(1 << 20)].entries()) {
      const key = probe.prefix + index
      yield* probe.accept(probe.confirm("a", { key, outcome }))
      yield* probe.expect(probe.claim("b", { key }), "Processed", { outcome })
    }
  },

  *"keys and holders are exact text, up to 2,048 bytes for a key"(probe) {
    const long = "k".repeat(2047 - probe.prefix.length)
    for (const text of ["k", "K", "k ", "\u00e9", "e\u0301", "e", `${long}1`, `${long}2`, ...awkwardText]) {
      const record = { key: probe.prefix + text, holder: text.slice(0, 64) }
      yield* probe.accept(probe.claim("a", record))
      yield* probe.expect(probe.claim("b", record), "Held")
      has("the record", yield* probe.backend.inspect(record.key), record)
      yield* probe.accept(probe.confirm("a", { key: record.key }))
    }
  }
}
