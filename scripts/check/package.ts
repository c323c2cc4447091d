import { copyFileSync, existsSync, mkdirSync, mkdtempSync, rmSync, writeFileSync } from "node:fs"
import { tmpdir } from "node:os"
import { join } from "node:path"
import { pathToFileURL } from "node:url"
import { createCondaPrefix, installs } from "../servers/install.js"
import { entries, failOn, read, root, sh } from "./shell.js"

const name = "effect-idempotency"
const nodeMajors = [20, 24]
const typeScripts = ["5.9", "7"]

/** Subpaths, with the only packages beside `effect` that they may need. */
const groups: ReadonlyArray<readonly [subpaths: ReadonlyArray<string>, peers: ReadonlyArray<string>]> = [
  [["", "/memory", "/queue", "/event", "/command", "/inbox", "/consumer", "/testing"], []],
  [["/http"], ["@effect/platform"]],
  [["/redis"], ["ioredis"]],
  [
    ["/postgres", "/outbox"],
    ["@effect/sql", "@effect/sql-pg"]
  ],
  [["/bullmq"], ["bullmq", "ioredis"]],
  [["/nats"], ["@nats-io/jetstream", "@nats-io/transport-node"]],
  [["/amqp"], ["amqplib"]]
]

const versions: Record<string, string> = JSON.parse(read("package.json")).devDependencies

const nodeOf = async (major: number): Promise<string> => {
  if (process.version.startsWith(`v${major}.`)) return process.execPath
  const prefix = join(installs, `node-${major}`)
  if (!existsSync(join(prefix, "bin/node"))) {
    console.error(
      `Node ${major} is missing: installing it from conda-forge into ${prefix}, with micromamba, mamba or conda`
    )
    await createCondaPrefix(`nodejs=${major}`, prefix)
  }
  return join(prefix, "bin/node")
}

const project = (folder: string, packages: ReadonlyArray<string>): string => {
  mkdirSync(folder)
  writeFileSync(join(folder, "package.json"), JSON.stringify({ private: true, type: "module" }))
  sh(folder, "npm", "install", "--prefer-offline", "--no-audit", ...packages)
  return folder
}

const withPeers = (source: string, peers: ReadonlyArray<string>): Array<string> => [
  source,
  ...["effect", "@types/node", ...peers].map((peer) => `${peer}@${versions[peer]}`)
]

/** Compiles a user's files. Our declarations are checked too; what is wrong inside other packages is not ours to fix. */
const compile = (folder: string, tsc: string, files: ReadonlyArray<string>): void => {
  const compilerOptions = { target: "ES2022", module: "NodeNext", strict: true, skipLibCheck: false, types: ["node"] }
  writeFileSync(join(folder, "tsconfig.json"), JSON.stringify({ compilerOptions, files }))
  try {
    sh(folder, tsc, "--pretty", "false")
  } catch (error) {
    const errors = (error as Error).message.split("\n").filter((line) => line.includes("error TS"))
    if (errors.length === 0) throw error
    failOn(errors.filter((line) => !line.startsWith("node_modules/") || line.startsWith(`node_modules/${name}/`)))
  }
}

/** The package as users get it: from a tarball and from git, on each Node and TypeScript that we support. */
export const checkPackage = async (): Promise<object> => {
  const listed = groups.flatMap(([subpaths]) => subpaths.map((subpath) => name + subpath))
  failOn(entries().flatMap(([entry]) => (listed.includes(entry) ? [] : [`${entry} is in no group`])))
  const nodes = []
  for (const major of nodeMajors) nodes.push(await nodeOf(major))

  const temp = mkdtempSync(join(tmpdir(), `${name}-`))
  try {
    const tarball = join(
      temp,
      sh(root, "npm", "pack", "--silent", "--pack-destination", temp).trim().split("\n").at(-1)!
    )
    sh(root, "npx", "publint", "--strict", tarball)
    sh(root, "npx", "attw", "--profile", "esm-only", tarball)
    const compilers = typeScripts.map((version) =>
      join(project(join(temp, `ts-${version}`), [`typescript@${version}`]), "node_modules/.bin/tsc")
    )

    const attempts = [
      ...groups.map(([subpaths, peers]) => ({ source: tarball, subpaths, peers })),
      { source: `git+${pathToFileURL(root)}`, subpaths: [""], peers: [] }
    ]
    for (const [index, { peers, source, subpaths }] of attempts.entries()) {
      const folder = project(join(temp, `user-${index}`), withPeers(source, peers))
      writeFileSync(
        join(folder, "imports.ts"),
        subpaths.map((subpath, n) => `export * as m${n} from "${name}${subpath}"\n`).join("")
      )
      const programs = ["imports"]
      if (peers.length === 0) {
        copyFileSync(join(root, "test/package/user.ts"), join(folder, "user.ts"))
        programs.push("user")
      }
      for (const tsc of compilers)
        compile(
          folder,
          tsc,
          programs.map((program) => `${program}.ts`)
        )
      for (const node of nodes) for (const program of programs) sh(folder, node, `${program}.js`)
    }
    return {
      installs: attempts.length,
      node: nodes.map((node) => sh(root, node, "--version").trim()),
      typeScript: compilers.map((tsc) => sh(root, tsc, "--version").trim())
    }
  } finally {
    rmSync(temp, { recursive: true, force: true })
  }
}
