import { realpath } from "node:fs/promises"
import { dirname, join } from "node:path"
import { environment, type Package, run } from "./install.js"
import { host } from "./ports.js"
import { type Server, startServer } from "./server.js"
import { handOver, user } from "./unprivileged.js"

const postgres: Package = {
  program: "postgres",
  names: { apt: "postgresql", conda: "postgresql", dnf: "postgresql-server", apk: "postgresql", brew: "postgresql@17" },
  folders: [
    "/usr/lib/postgresql/*/bin",
    "/usr/pgsql-*/bin",
    "/usr/libexec/postgresql*",
    "/opt/homebrew/opt/postgresql*/bin",
    "/usr/local/opt/postgresql*/bin"
  ]
}

export interface PostgresOptions {
  /** Server settings, such as `{ max_connections: "20" }`. */
  readonly settings?: Readonly<Record<string, string>>
}

/** Starts Postgres with default durability, UTF8, trust authentication and room for 300 connections. */
export const startPostgres = ({ settings }: PostgresOptions = {}): Promise<Server> =>
  startServer(
    "postgres",
    async ({ port, folder }) => {
      const program = await handOver(postgres, folder)
      const env = environment(program)
      const data = join(folder, "data")
      await run(
        join(dirname(await realpath(program.path)), "initdb"),
        ["--pgdata", data, "--username=postgres", "--auth=trust", "--encoding=UTF8", "--locale=C", "--no-sync"],
        { ...user, cwd: folder, env }
      )
      const all = { max_connections: 300, ...settings, listen_addresses: host, port, unix_socket_directories: "" }
      return {
        url: `postgres://postgres@${host}:${port}/postgres`,
        command: program.path,
        args: ["-D", data, ...Object.entries(all).flatMap(([name, value]) => ["-c", `${name}=${value}`])],
        env,
        user,
        ready: /ready to accept connections/
      }
    },
    // An immediate shutdown, which unlike SIGKILL ends the backends and frees the shared memory.
    "QUIT"
  )
