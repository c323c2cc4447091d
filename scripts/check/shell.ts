import { spawnSync } from "node:child_process"
import { readdirSync, readFileSync } from "node:fs"
import { join } from "node:path"
import { fileURLToPath } from "node:url"

export const root: string = fileURLToPath(new URL("../..", import.meta.url))

export const read = (path: string): string => readFileSync(join(root, path), "utf8")

/** Paths from the root, of the files under `folder` with this ending. */
export const filesIn = (folder: string, ending: string): Array<string> =>
  readdirSync(join(root, folder), { recursive: true, encoding: "utf8" })
    .filter((name) => name.endsWith(ending))
    .map((name) => `${folder}/${name}`)

/** Runs a command and gives its output, which a failure throws. */
export const sh = (cwd: string, command: string, ...args: Array<string>): string => {
  const { error, status, stderr, stdout } = spawnSync(command, args, { cwd, encoding: "utf8", maxBuffer: 1 << 28 })
  if (status === 0) return stdout
  throw new Error(`${[command, ...args].join(" ")}\n${error?.message ?? stdout + stderr}`)
}

export const failOn = (problems: ReadonlyArray<string>): void => {
  if (problems.length > 0) throw new Error(problems.join("\n"))
}

/** Each public import, with its source file. */
export const entries = (): Array<readonly [name: string, file: string]> =>
  Object.entries<[string]>(JSON.parse(read("tsconfig.json")).compilerOptions.paths).map(([name, [file]]) => [
    name,
    file
  ])
