import { readFileSync } from "node:fs"
import { expect, it } from "vitest"

/** The packages that a source file loads, itself or through others. */
const packagesOf = (file: URL, seen = new Set<string>()): Array<string> => {
  if (seen.has(file.href)) return []
  seen.add(file.href)
  const imports = readFileSync(file, "utf8").matchAll(/^(?:import|export) (?!type )[^"=]*? from "(.+)"$/gm)
  return [...imports].flatMap(([, path]) =>
    path!.startsWith(".")
      ? packagesOf(new URL(path!.replace(/js$/, "ts"), file), seen)
      : [path!.replace(/^effect\/.*/, "effect")]
  )
}

it.each([
  ["BullMq", ["bullmq"]],
  ["Nats", ["@nats-io/jetstream", "@nats-io/transport-node"]],
  ["Amqp", ["amqplib"]],
  ["Consumer", []]
])("%s loads no peer but its own and effect", (entry, peers) => {
  const loaded = new Set(packagesOf(new URL(`../../src/brokers/${entry}.ts`, import.meta.url)))
  expect([...loaded].filter((name) => !name.startsWith("node:")).sort()).toEqual(
    [...peers, "effect", "lossless-json", "uuid"].sort()
  )
})
