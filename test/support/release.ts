import { execFileSync } from "node:child_process"
import { mkdirSync, readFileSync } from "node:fs"
import { join } from "node:path"
import { fileURLToPath } from "node:url"

const commits = { "0.1.0": "dc58a8e" }
const root = fileURLToPath(new URL("../..", import.meta.url))
const unpacked = new Set<string>()

/**
 * A subpath of an earlier release, such as `"/redis"`, from the repository's history. It shares today's peers, so one
 * program can write with the release and read with today's code.
 */
export const fromRelease = (version: keyof typeof commits, subpath = "") => {
  const folder = join(root, ".scratch", `release-${version}`)
  if (!unpacked.has(version)) {
    mkdirSync(folder, { recursive: true })
    const archive = ["archive", commits[version], "src", "package.json"]
    execFileSync("tar", ["-xC", folder], { input: execFileSync("git", archive, { cwd: root, maxBuffer: 1 << 26 }) })
    unpacked.add(version)
  }
  const built: string = JSON.parse(readFileSync(join(folder, "package.json"), "utf8")).exports[`.${subpath}`].default
  return import(join(folder, built.replace("./dist/", "src/").replace(/\.js$/, ".ts")))
}
