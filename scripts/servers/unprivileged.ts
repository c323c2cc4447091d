import { chown } from "node:fs/promises"
import { join } from "node:path"
import { duplicate, environment, locate, type Package, type Program, run } from "./install.js"

/** Who runs the servers that refuse root: nobody when we are root, otherwise ourselves. */
export const user = process.getuid?.() === 0 ? { uid: 65_534, gid: 65_534 } : undefined

/** Gives `folder` and a program to that user. One that we installed out of their reach is repeated in `folder`. */
export const handOver = async (wanted: Package, folder: string): Promise<Program> => {
  const program = await locate(wanted)
  if (user === undefined) return program
  await chown(folder, user.uid, user.gid)
  try {
    await run(program.path, ["--version"], { ...user, cwd: folder, env: environment(program) })
    return program
  } catch (cause) {
    if (program.prefix === undefined) {
      throw new Error(`${program.path} refuses root, and user ${user.uid} cannot run it in ${folder}`, { cause })
    }
    return duplicate(wanted, program.path, program.prefix, join(folder, "program"))
  }
}
