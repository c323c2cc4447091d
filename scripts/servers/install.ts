import { execFile } from "node:child_process"
import { existsSync, readdirSync } from "node:fs"
import { chmod, mkdir, mkdtemp, realpath, rm, symlink } from "node:fs/promises"
import { basename, delimiter, dirname, join, relative } from "node:path"
import { fileURLToPath } from "node:url"
import { promisify } from "node:util"

export const run = promisify(execFile)

/** A program, and its package's name in each package manager that has it. */
export interface Package {
  readonly program: string
  readonly names: { readonly apt: string } & Partial<Record<"conda" | "dnf" | "apk" | "brew", string>>
  /** Folders that may hold the program, besides the usual ones. `*` stands for a version. */
  readonly folders?: ReadonlyArray<string>
}

export interface Program {
  readonly path: string
  /** The folder that we installed it into. Absent when the system had it. */
  readonly prefix?: string | undefined
}

export const installs: string = fileURLToPath(new URL("../../.servers", import.meta.url))
const pathFolders = (): Array<string> => (process.env["PATH"] ?? "").split(delimiter).filter(Boolean)
const onPath = (name: string): boolean => pathFolders().some((folder) => existsSync(join(folder, name)))

/** Expands each `*` in a path, newest version first. */
export const expand = (pattern: string): Array<string> => {
  if (!pattern.includes("*")) return existsSync(pattern) ? [pattern] : []
  const [before = "", after] = basename(pattern).split("*")
  return expand(dirname(pattern)).flatMap((folder) =>
    after === undefined
      ? expand(join(folder, before))
      : readdirSync(folder)
          .filter((name) => name.startsWith(before) && name.endsWith(after))
          .sort((a, b) => b.localeCompare(a, "en", { numeric: true }))
          .map((name) => join(folder, name))
  )
}

const find = ({ program, folders = [] }: Package, prefix?: string): Program | undefined => {
  const usual = [...folders, "/usr/bin", "/usr/sbin", "/usr/local/sbin", "/bin"]
  const places = prefix === undefined ? [...folders, ...pathFolders(), ...usual] : usual.map((to) => join(prefix, to))
  const [path] = places.flatMap((folder) => expand(join(folder, program)))
  return path === undefined ? undefined : { path, prefix }
}

/** The environment in which a program finds the libraries that were unpacked beside it. */
export const environment = ({ prefix }: Program): NodeJS.ProcessEnv => ({
  PATH: [...(prefix === undefined ? [] : [join(prefix, "bin")]), ...pathFolders()].join(delimiter),
  LC_ALL: "C",
  LD_LIBRARY_PATH:
    prefix === undefined
      ? process.env["LD_LIBRARY_PATH"]
      : ["usr/lib/*-linux-gnu", "lib/*-linux-gnu"].flatMap((to) => expand(join(prefix, to))).join(delimiter)
})

// With its own lists and cache apt needs no root, and unpacking runs no package script, so the system stays as it was.
const unpackDebs = async (name: string, prefix: string): Promise<void> => {
  const state = join(prefix, "apt")
  for (const folder of ["lists", "archives"]) await mkdir(join(state, folder, "partial"), { recursive: true })
  const options = [`Dir::State::Lists=${state}/lists`, `Dir::Cache=${state}`, "Debug::NoLocking=1"].flatMap(
    (option) => ["-o", option]
  )
  await run("apt-get", [...options, "update"])
  await run("apt-get", [...options, "install", "--yes", "--download-only", "--no-install-recommends", name])
  for (const deb of expand(join(state, "archives/*.deb"))) await run("dpkg-deb", ["--extract", deb, prefix])
  await rm(state, { recursive: true })
}

const condaClient = (): string | undefined => ["micromamba", "mamba", "conda"].find(onPath)

export const createCondaPrefix = (name: string, prefix: string): Promise<unknown> =>
  run(condaClient() ?? "micromamba", ["create", "-qy", "--override-channels", "-c", "conda-forge", "-p", prefix, name])

type Installer = readonly [source: string, install: (prefix: string) => Promise<unknown>]

// apt comes first: its versions are the older ones, which the library must support.
const installers = ({ names: { apt, conda } }: Package): Array<Installer> => {
  const found: Array<Installer> = []
  if (onPath("apt-get")) found.push([`the apt package ${apt}`, (prefix) => unpackDebs(apt, prefix)])
  if (conda !== undefined && condaClient() !== undefined) {
    found.push([`the conda-forge package ${conda}`, (prefix) => createCondaPrefix(conda, prefix)])
  }
  return found
}

const advice = ({ program, names }: Package): string => {
  const commands = [
    ["apt-get", "sudo apt-get install", names.apt],
    ["dnf", "sudo dnf install", names.dnf],
    ["apk", "sudo apk add", names.apk],
    ["brew", "brew install", names.brew]
  ] as const
  const command = commands.find(([manager, , name]) => name !== undefined && onPath(manager))
  return command === undefined
    ? `Install it and put ${program} on PATH (on Debian: sudo apt-get install ${names.apt})`
    : `Install it with: ${command[1]} ${command[2]}`
}

const findOrInstall = async (wanted: Package): Promise<Program> => {
  const link = join(installs, wanted.program)
  const present = find(wanted) ?? find(wanted, link)
  if (present !== undefined) return present

  const failures: Array<unknown> = []
  for (const [source, install] of installers(wanted)) {
    console.error(`${wanted.program} is missing: installing ${source} into ${installs}`)
    let attempt: string | undefined
    try {
      await mkdir(installs, { recursive: true })
      attempt = await mkdtemp(`${link}-`)
      await chmod(attempt, 0o755)
      const prefix = join(attempt, "root")
      await install(prefix)
      if (find(wanted, prefix) === undefined) throw new Error(`${source} has no ${wanted.program}`)
      // Only a finished install gets the link. Of several processes, the first wins and the rest drop their copy.
      await symlink(join(basename(attempt), "root"), link)
    } catch (failure) {
      failures.push(failure)
      if (attempt !== undefined) await rm(attempt, { recursive: true, force: true })
    }
    const installed = find(wanted, link)
    if (installed !== undefined) return installed
  }
  throw new Error(`${wanted.program} is missing and could not be installed. ${advice(wanted)}`, { cause: failures })
}

/** Repeats one of our installs in the folder `to`, readable by every user. */
export const duplicate = async ({ names }: Package, path: string, from: string, to: string): Promise<Program> => {
  // conda writes the prefix into its binaries, so a copy would still read the original. Its cache makes this quick.
  if (names.conda !== undefined && existsSync(join(from, "conda-meta"))) await createCondaPrefix(names.conda, to)
  else await run("cp", ["-RP", await realpath(from), to])
  await run("chmod", ["-R", "a+rX", to])
  return { path: join(to, relative(from, path)), prefix: to }
}

const located = new Map<Package, Promise<Program>>()

/** Finds a program on the system or in `.servers/`, and installs it there when it is in neither. */
export const locate = (wanted: Package): Promise<Program> => {
  const program = located.get(wanted) ?? findOrInstall(wanted)
  located.set(wanted, program)
  return program
}
