import { expect, it } from "vitest"
import { importProblems } from "../../scripts/check/imports.js"

const problems = (imports: Record<string, Array<string>>) => importProblems(new Map(Object.entries(imports)))

it("lets imports run down the layout", () => {
  expect(problems({ "src/tiers/Queue.ts": ["src/guard/Call.ts"], "src/Storage.ts": ["src/engine/claim.ts"] })).toEqual(
    []
  )
})

it("keeps the engine private to Storage, and refuses an import that runs upwards", () => {
  expect(problems({ "src/guard/Call.ts": ["src/engine/Engine.ts"], "src/core/key.ts": ["src/Storage.ts"] })).toEqual([
    "src/guard/Call.ts (guard) must not import src/engine/Engine.ts",
    "src/core/key.ts (core) must not import src/Storage.ts"
  ])
})

it("finds a circle of files", () => {
  const circle = {
    "src/core/a.ts": ["src/core/b.ts"],
    "src/core/b.ts": ["src/core/c.ts"],
    "src/core/c.ts": ["src/core/a.ts"]
  }
  expect(problems(circle)).toEqual(["a circle: src/core/a.ts → src/core/b.ts → src/core/c.ts → src/core/a.ts"])
})

it("finds a circle of folders whose files have none", () => {
  const circle = { "src/layers/a/one.ts": ["src/layers/b/two.ts"], "src/layers/b/three.ts": ["src/layers/a/four.ts"] }
  expect(problems(circle)).toEqual(["a circle: src/layers/a → src/layers/b → src/layers/a"])
})
