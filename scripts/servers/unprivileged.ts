import { chown, realpath } from "node:fs/promises"
import { join, relative } from "node:path"
import { environment, type Program, run } from "./install.js"

/** Who runs the servers that refuse root: nobody when we are root, otherwise ourselves. */
export const user = process.getuid?.() === 0 ? { uid: 65_534, gid: 65_534 } : undefined

/** Gives `folder` to that user, and copies the program there if it was installed out of their reach, as under /root. */
export const handOver = async (program: Program, folder: string): Promise<Program> => {
  if (user === undefined) return program
  await chown(folder, user.uid, user.gid)
  try {
    await run(program.path, ["--version"], { ...user, cwd: folder, env: environment(program) })
    return program
  } catch (cause) {
    if (program.prefix === undefined) {
      throw new Error(`${program.path} refuses root, and user ${user.uid} cannot run it in ${folder}`, { cause })
    }
    const prefix = join(folder, "program")
    await run("cp", ["-RP", await realpath(program.prefix), prefix])
    await run("chmod", ["-R", "a+rX", prefix])
    return { prefix, path: join(prefix, relative(program.prefix, program.path)) }
  }
}
