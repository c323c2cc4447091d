import { expect, it } from "@effect/vitest"
import { FastCheck } from "effect"
import { toReply, toStored } from "../../src/layers/redis/record.js"
import { awkwardText, forAll, textOf, token } from "../support/properties.js"

const since = 1_700_000_000_000
const now = String(since + 5)

it("a record gives back its fingerprint and its text, whatever that holds", () =>
  forAll(
    FastCheck.tuple(token, FastCheck.option(token, { nil: undefined }), awkwardText),
    ([owner, fingerprint, text]) => {
      const [claim, processed] = ["c", "p"].map((state) => `1|${state}|${since}|${owner}|${fingerprint ?? ""}|${text}`)
      expect(toStored("k", [claim!, 9, now])).toEqual({
        key: "k",
        state: "inFlight",
        since,
        expiresAt: since + 14,
        fingerprint,
        holder: text
      })
      expect(toStored("k", [processed!, -1, now])).toEqual({
        key: "k",
        state: "processed",
        since,
        fingerprint,
        outcome: text
      })
      expect(toReply([claim, 9, now])).toEqual({ _tag: "Held", fingerprint, age: 5, expiresIn: 9 })
      expect(toReply(processed)).toEqual({ _tag: "Processed", fingerprint, outcome: text })
    }
  ))

it("text that is not a whole record of this format is unreadable", () => {
  const head = FastCheck.constantFrom(
    `1|p|${since}|`,
    `1|c|${since}|`,
    `2|p|${since}|`,
    `1|x|${since}|`,
    "1|p|17|",
    `\n1|p|${since}|`,
    ""
  )
  const seen = new Set<unknown>()
  forAll(
    FastCheck.tuple(head, textOf(["|", "a", "1", "\n", "é"], 6)),
    ([start, rest]) => {
      const [version, state, time, ...fields] = (start + rest).split("|")
      const isRecord =
        version === "1" && (state === "c" || state === "p") && time === String(since) && fields.length >= 3
      const found = toStored("k", [start + rest, -1, now])?.state
      expect(found).toBe(isRecord ? (state === "c" ? "inFlight" : "processed") : "unreadable")
      seen.add(found)
    },
    2000
  )
  expect(seen.size).toBe(3)
})
