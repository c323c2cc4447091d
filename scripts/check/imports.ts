import { posix } from "node:path"
import ts from "typescript"
import { failOn, filesIn, read } from "./shell.js"

// A file belongs to the first part whose pattern it matches, and may import from its own part and those listed.
const base = ["base"]
const storage = ["storage", ...base]
const guard = ["guard", ...storage]
const parts: ReadonlyArray<readonly [name: string, files: RegExp, mayImport: ReadonlyArray<string>]> = [
  ["base", /^src\/(internal\/|Errors|Envelope)/, []],
  ["storage", /^src\/(storage\/|Storage)/, base],
  ["guard", /^src\/(guard\/|Idempotency|Options|index)/, storage],
  ["migrations", /^src\/layers\/postgres\/migrate/, base],
  ["layers", /^src\/layers\//, ["migrations", ...storage]],
  ["tiers", /^src\/tiers\//, guard],
  ["publisher", /^src\/outbox\/Publisher/, base],
  ["outbox", /^src\/outbox\//, ["publisher", "migrations", ...base]],
  ["brokers", /^src\/brokers\//, ["tiers", "publisher", ...guard]],
  ["testing", /^src\/testing\//, ["layers", ...guard]]
]

const partOf = (file: string): (typeof parts)[number] | undefined => parts.find(([, files]) => files.test(file))

/** Imports run one way: brokers → tiers → guard → storage ← layers. */
export const checkImports = (): object => {
  const files = filesIn("src", ".ts")
  failOn(
    files.flatMap((file) => {
      const part = partOf(file)
      if (part === undefined) return [`${file} belongs to no part`]
      return ts
        .preProcessFile(read(file))
        .importedFiles.filter(({ fileName }) => fileName.startsWith("."))
        .map(({ fileName }) => posix.join(posix.dirname(file), fileName))
        .filter((target) => ![part[0], ...part[2]].includes(partOf(target)?.[0] ?? ""))
        .map((target) => `${file} (${part[0]}) must not import ${target}`)
    })
  )
  return { files: files.length }
}
