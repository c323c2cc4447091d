import { execFileSync } from "node:child_process"
import { copyFileSync, existsSync, mkdirSync, rmSync, statSync, symlinkSync } from "node:fs"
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

/** Compiles the contestants into `directory`, with the built library installed beside them. Returns the worker's path. */
export const build = (directory: string): string => {
  console.error("Building the library and the contestants")
  const compile = (project: string, rootDir: string, outDir: string): void => {
    rmSync(outDir, { recursive: true, force: true })
    // Types are checked elsewhere; skipping them changes no emitted line.
    const flags = "--noCheck --noResolve --noEmit false --declaration false --declarationMap false".split(" ")
    const tsc = resolveFrom(root, "typescript/bin/tsc")
    execFileSync(process.execPath, [tsc, "-p", project, "--rootDir", rootDir, "--outDir", outDir, ...flags], {
      stdio: ["ignore", 2, 2]
    })
  }
  const library = join(directory, "node_modules/effect-idempotency")
  rmSync(library, { recursive: true, force: true })
  mkdirSync(library, { recursive: true })
  copyFileSync(join(root, "package.json"), join(library, "package.json"))
  // The library must find its own dependencies, not the peers' versions of them.
  symlinkSync(join(root, "node_modules"), join(library, "node_modules"), "junction")
  compile(join(root, "tsconfig.build.json"), join(root, "src"), join(library, "dist"))
  compile(join(benchDirectory, "tsconfig.json"), benchDirectory, join(directory, "bench"))
  if (resolveFrom(directory, "effect") !== resolveFrom(root, "effect")) {
    throw new Error("bench/node_modules holds a second copy of effect. Remove the dependency that brings it.")
  }
  return join(directory, "bench/harness/worker.js")
}
