import { chmod, writeFile } from "node:fs/promises"
import { join } from "node:path"
import { environment, type Package } from "./install.js"
import { host } from "./ports.js"
import { type Server, startServer } from "./server.js"
import { handOver, user } from "./unprivileged.js"

const pgBouncer: Package = {
  program: "pgbouncer",
  names: { apt: "pgbouncer", dnf: "pgbouncer", apk: "pgbouncer", brew: "pgbouncer" }
}

export interface PgBouncerOptions {
  /** Connections to Postgres for each database. Defaults to 20. */
  readonly poolSize?: number
}

/** Starts PgBouncer in transaction mode, in front of every database of `postgres`. */
export const startPgBouncer = (
  postgres: Pick<Server, "port">,
  { poolSize = 20 }: PgBouncerOptions = {}
): Promise<Server> =>
  startServer("pgbouncer", async ({ port, folder }) => {
    const program = await handOver(pgBouncer, folder)
    const file = join(folder, "pgbouncer.ini")
    const config = [
      "[databases]",
      `* = host=${host} port=${postgres.port} user=postgres`,
      "[pgbouncer]",
      `listen_addr = ${host}`,
      `listen_port = ${port}`,
      "unix_socket_dir =",
      "auth_type = any",
      "pool_mode = transaction",
      `default_pool_size = ${poolSize}`,
      "max_client_conn = 1000"
    ]
    await writeFile(file, `${config.join("\n")}\n`)
    await chmod(file, 0o644)
    const url = `postgres://postgres@${host}:${port}/postgres`
    return { url, command: program.path, args: [file], env: environment(program), user, ready: /process up/ }
  })
