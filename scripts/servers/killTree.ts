import { execFileSync } from "node:child_process"
import { readdirSync, readFileSync } from "node:fs"

type Row = readonly [pid: string, state: string, parent: string]

// Small Linux images have no ps, and macOS has no /proc.
const processTable = (): Array<Row> => {
  const lines =
    process.platform === "linux"
      ? readdirSync("/proc")
          .filter((name) => /^\d+$/.test(name))
          .map((pid) => {
            try {
              return readFileSync(`/proc/${pid}/stat`, "utf8").replace(/\(.*\)/s, "")
            } catch {
              return "" // It ended after the listing.
            }
          })
      : execFileSync("ps", ["-A", "-o", "pid=,state=,ppid="], { encoding: "utf8" }).split("\n")
  return lines.map((line) => {
    const [pid = "", state = "", parent = ""] = line.trim().split(/\s+/)
    return [pid, state, parent]
  })
}

const signal = (pid: number, name: NodeJS.Signals): void => {
  try {
    process.kill(pid, name)
  } catch (error) {
    if ((error as NodeJS.ErrnoException).code !== "ESRCH") throw error
  }
}

/**
 * Kills a process and its descendants, and returns a check that all have ended. A group kill would miss Postgres's
 * backends, which each lead a group of their own.
 */
export const killTree = (root: number): (() => boolean) => {
  signal(root, "SIGSTOP") // It must not fork while we list its children.
  const table = processTable()
  const tree = new Set([String(root)])
  for (const member of tree) for (const [pid, , parent] of table) if (parent === member) tree.add(pid)
  for (const pid of [...tree].reverse()) signal(Number(pid), "SIGKILL")
  return () => processTable().every(([pid, state]) => !tree.has(pid) || state.startsWith("Z"))
}
