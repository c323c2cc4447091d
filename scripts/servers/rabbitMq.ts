import { execFile } from "node:child_process"
import { writeFile } from "node:fs/promises"
import { delimiter, dirname, join } from "node:path"
import { promisify } from "node:util"
import { environment, expand, locate, type Package } from "./install.js"
import { freePort, host } from "./ports.js"
import { type Server, startGroup, startServer } from "./server.js"

const rabbitMq: Package = {
  program: "rabbitmq-server",
  names: {
    apt: "rabbitmq-server",
    conda: "rabbitmq-server",
    dnf: "rabbitmq-server",
    apk: "rabbitmq-server",
    brew: "rabbitmq"
  },
  // The script in /usr/sbin is a wrapper that insists on the system's user and folders.
  folders: ["/usr/lib/rabbitmq/bin", "/lib/rabbitmq/sbin"]
}

// Debian's erl script has /usr/lib/erlang built in. This one takes its place for an unpacked Erlang.
const erlScript = '#!/bin/sh\nEMU=beam PROGNAME=erl exec "$BINDIR/erlexec" "$@"\n'

/** A RabbitMQ server. */
export interface RabbitMq extends Server {
  /** Runs `rabbitmqctl` on this server. */
  readonly control: (...args: ReadonlyArray<string>) => Promise<unknown>
}

/**
 * Starts RabbitMQ, whose `guest` user may do anything. On 3.10, a quorum queue declared just before `kill` comes back
 * with no leader: leave two seconds between them.
 */
export const startRabbitMq = async (): Promise<RabbitMq> => {
  const program = await locate(rabbitMq)
  const [unpacked] = program.prefix === undefined ? [] : expand(join(program.prefix, "usr/lib/erlang/erts-*/bin"))
  const base = environment(program)

  return startGroup(async (own) => {
    // Left to itself, Erlang starts an epmd that listens on every interface and outlives it.
    const epmd = await own(
      startServer("epmd", async ({ port }) => ({
        url: `tcp://${host}:${port}`,
        command: join(unpacked ?? "", "epmd"),
        args: ["-d", "-d", "-address", host, "-port", String(port)],
        env: base,
        ready: /entering the main select/
      }))
    )
    let env: NodeJS.ProcessEnv = {}
    const server = await own(
      startServer("rabbitmq", async ({ port, folder }) => {
        await writeFile(join(folder, "rabbitmq.conf"), `listeners.tcp.1 = ${host}:${port}\n`)
        if (unpacked !== undefined) await writeFile(join(folder, "erl"), erlScript, { mode: 0o755 })
        env = {
          ...base,
          ...(unpacked !== undefined && {
            PATH: [folder, unpacked, base["PATH"]].join(delimiter),
            ESCRIPT_EMULATOR: join(folder, "erl"),
            ROOTDIR: dirname(dirname(unpacked)),
            BINDIR: unpacked
          }),
          HOME: folder,
          ERL_EPMD_ADDRESS: host,
          ERL_EPMD_PORT: String(epmd.port),
          RABBITMQ_NODENAME: "rabbit@localhost",
          RABBITMQ_DIST_PORT: String(await freePort()),
          RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS: "+fnu -start_epmd false -kernel inet_dist_use_interface {127,0,0,1}",
          RABBITMQ_CTL_ERL_ARGS: "+fnu -start_epmd false -kernel inet_dist_use_interface {127,0,0,1}",
          RABBITMQ_SCHEDULER_BIND_TYPE: "u",
          RABBITMQ_LOGS: "-",
          // Each of these defaults to the system's own RabbitMQ.
          RABBITMQ_CONFIG_FILE: join(folder, "rabbitmq.conf"),
          RABBITMQ_CONFIG_FILES: join(folder, "conf.d"),
          RABBITMQ_CONF_ENV_FILE: join(folder, "rabbitmq-env.conf"),
          RABBITMQ_ADVANCED_CONFIG_FILE: join(folder, "advanced.config"),
          RABBITMQ_ENABLED_PLUGINS_FILE: join(folder, "enabled_plugins"),
          RABBITMQ_MNESIA_BASE: join(folder, "data"),
          RABBITMQ_LOG_BASE: join(folder, "log")
        }
        const url = `amqp://guest:guest@${host}:${port}`
        return { url, command: program.path, args: [], env, ready: /Server startup complete/ }
      })
    )
    const control: RabbitMq["control"] = (...args) =>
      promisify(execFile)(join(dirname(program.path), "rabbitmqctl"), args, { env })
    // Mnesia answers a declaration before it logs the decision to commit, and a restart rolls back one that has none.
    let running = true
    const kill = async (): Promise<void> => {
      if (running) await control("eval", "mnesia:sync_log().")
      running = false
      await server.kill()
    }
    const restart = async (): Promise<void> => {
      await kill()
      await server.restart()
      running = true
    }
    return { ...server, control, kill, restart }
  })
}
