import { posix } from "node:path"
import ts from "typescript"
import { failOn, filesIn, read } from "./shell.js"

/** Each file of `src/`, and the files that it imports, for their types too. */
export type Imports = ReadonlyMap<string, ReadonlyArray<string>>

// A file belongs to the first part whose pattern it matches, and may import from its own part and those listed.
const base = ["core", "compat"]
const storage = ["Storage", ...base]
const guard = ["guard", ...storage]
const parts: ReadonlyArray<readonly [name: string, files: RegExp, mayImport: ReadonlyArray<string>]> = [
  ["core", /^src\/(core\/|Envelope)/, []],
  ["compat", /^src\/compat\//, []],
  ["engine", /^src\/engine\//, base],
  ["Storage", /^src\/Storage/, ["engine", ...base]],
  ["guard", /^src\/(guard\/|Idempotency)/, storage],
  ["transactions", /^src\/sql\/Transactions/, storage],
  ["sql", /^src\/sql\//, storage],
  ["layers", /^src\/layers\//, ["sql", "transactions", ...storage]],
  ["publisher", /^src\/outbox\/Publisher/, base],
  ["relay", /^src\/outbox\/(relay\/|Store)/, ["publisher", "core"]],
  ["outbox", /^src\/outbox\//, ["relay", "publisher", "sql", ...base]],
  ["tiers", /^src\/tiers\//, ["transactions", ...guard]],
  ["http", /^src\/http\//, ["tiers", ...guard]],
  ["brokers", /^src\/brokers\//, ["tiers", "publisher", "transactions", ...guard]],
  ["testing", /^src\/testing\//, ["brokers", "layers", ...guard]],
  ["index", /^src\/index/, ["transactions", ...guard]]
]

const partOf = (file: string): (typeof parts)[number] | undefined => parts.find(([, files]) => files.test(file))

const wrongWays = (imports: Imports): Array<string> =>
  [...imports].flatMap(([file, targets]) => {
    const part = partOf(file)
    if (part === undefined) return [`${file} belongs to no part`]
    return targets
      .filter((target) => ![part[0], ...part[2]].includes(partOf(target)?.[0] ?? ""))
      .map((target) => `${file} (${part[0]}) must not import ${target}`)
  })

// An import joins the two entries, files or folders, at which its ends' paths part. So one graph shows a circle of
// files and a circle of folders alike.
const siblings = (from: string, to: string): [string, string] => {
  const [a, b] = [from.split("/"), to.split("/")]
  const depth = a.findIndex((name, index) => name !== b[index]) + 1 || a.length
  return [a.slice(0, depth).join("/"), b.slice(0, depth).join("/")]
}

const circles = (imports: Imports): Array<string> => {
  const edges = new Map<string, Set<string>>()
  for (const [from, to] of [...imports].flatMap(([file, targets]) => targets.map((target) => siblings(file, target)))) {
    edges.set(from, (edges.get(from) ?? new Set<string>()).add(to))
  }
  const visited = new Set<string>()
  const visit = (entry: string, path: ReadonlyArray<string>): Array<string> => {
    if (path.includes(entry)) return [`a circle: ${[...path.slice(path.indexOf(entry)), entry].join(" → ")}`]
    if (visited.has(entry)) return []
    visited.add(entry)
    return [...(edges.get(entry) ?? [])].flatMap((next) => visit(next, [...path, entry]))
  }
  return [...edges.keys()].flatMap((entry) => visit(entry, []))
}

/** What breaks the layout: imports run one way, with no circle among files or folders. */
export const importProblems = (imports: Imports): Array<string> => [...wrongWays(imports), ...circles(imports)]

const namesImportedBy = (file: string): Array<string> =>
  ts.preProcessFile(read(file)).importedFiles.map(({ fileName }) => fileName)

const importsOf = (file: string): Array<string> =>
  namesImportedBy(file)
    .filter((name) => name.startsWith("."))
    .map((name) => posix.join(posix.dirname(file), name).replace(/\.js$/, ".ts"))

// The HTTP protocol also serves applications that have no platform package, so only its adapters may need one.
const mayUsePlatform = /^src\/(compat\/|http\/platform\/|http\/Http\.ts)/

const platformProblems = (files: ReadonlyArray<string>): Array<string> => {
  const users = new Set(
    files.filter((file) => namesImportedBy(file).some((name) => name.startsWith("@effect/platform")))
  )
  const imports = files.map((file) => [file, importsOf(file)] as const)
  // The loop also visits the files that it adds.
  for (const user of users) for (const [file, targets] of imports) if (targets.includes(user)) users.add(file)
  return [...users]
    .filter((file) => !mayUsePlatform.test(file))
    .map((file) => `${file} must not import @effect/platform, directly or through another file`)
}

export const checkImports = (): object => {
  const files = filesIn("src", ".ts")
  failOn(importProblems(new Map(files.map((file) => [file, importsOf(file)]))))
  failOn(platformProblems(files))
  return { files: files.length }
}
