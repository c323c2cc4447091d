import { HttpClient } from "@effect/platform"
import { Effect } from "effect"
import { expect, it } from "vitest"

it("a client keeps the two functions that it was made with", () => {
  const [postprocess, preprocess] = [() => Effect.never, Effect.succeed]
  const client = HttpClient.makeWith(postprocess, preprocess)
  const halves = [client.postprocess, client.preprocess]
  expect(halves, "src/compat/clientHalves.ts assumes the fields postprocess and preprocess").toEqual([
    postprocess,
    preprocess
  ])
})
