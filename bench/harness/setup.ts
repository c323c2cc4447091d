import { execFileSync } from "node:child_process"
import { copyFileSync, existsSync, mkdirSync, rmSync, statSync } from "node:fs"
import { createRequire } from "node:module"
import { join } from "node:path"

export const benchDirectory: string = join(import.meta.dirname, "..")
const root = join(benchDirectory, "..")

const resolveFrom = (directory: string, id: string): string => createRequire(join(directory, "_")).resolve(id)

/** Installs the peers, unless they are as new as the lockfile. */
export const installPeers = (): void => {
  const installed = join(benchDirectory, "node_modules/.package-lock.json")
  const lockfile = join(benchDirectory, "package-lock.json")
  if (existsSync(installed) && statSync(installed).mtimeMs >= statSync(lockfile).mtimeMs) return
  console.error("Installing the peers")
  execFileSync("npm", ["ci", "--no-audit", "--no-fund", "--prefix", benchDirectory], { stdio: ["ignore", 2, 2] })
}

/**
 * Compiles the library and the contestants into `directory`, and returns the worker's path. The directory gets the
 * library's package.json, so the contestants import the built library through its real `exports`.
 */
export const build = (directory: string): string => {
  console.error("Building the library and the contestants")
  const compile = (project: string, rootDir: string, output: string): void => {
    const outDir = join(directory, output)
    rmSync(outDir, { recursive: true, force: true })
    // Types are checked elsewhere; skipping them changes no emitted line.
    const flags = "--noCheck --noResolve --noEmit false --declaration false --declarationMap false".split(" ")
    const tsc = resolveFrom(root, "typescript/bin/tsc")
    execFileSync(process.execPath, [tsc, "-p", project, "--rootDir", rootDir, "--outDir", outDir, ...flags], {
      stdio: ["ignore", 2, 2]
    })
  }
  mkdirSync(directory, { recursive: true })
  copyFileSync(join(root, "package.json"), join(directory, "package.json"))
  compile(join(root, "tsconfig.build.json"), join(root, "src"), "dist")
  compile(join(benchDirectory, "tsconfig.json"), benchDirectory, "bench")
  if (resolveFrom(directory, "effect") !== resolveFrom(root, "effect")) {
    throw new Error("bench/node_modules holds a second copy of effect. Remove the dependency that brings it.")
  }
  return join(directory, "bench/harness/worker.js")
}
