import { writeFile } from "node:fs/promises"
import { join } from "node:path"
import { environment, locate, type Package } from "./install.js"
import { host } from "./ports.js"
import { type Server, startServer } from "./server.js"

const nats: Package = {
  program: "nats-server",
  names: { apt: "nats-server", dnf: "nats-server", apk: "nats-server", brew: "nats-server" }
}

/** Starts NATS with JetStream. `config` is the text of its configuration file, for accounts and their limits. */
export const startNats = async (config = ""): Promise<Server> => {
  const program = await locate(nats)
  return startServer("nats", async ({ port, folder }) => {
    const file = join(folder, "nats.conf")
    await writeFile(file, `listen: "${host}:${port}"\n${config}\n`)
    return {
      url: `nats://${host}:${port}`,
      command: program.path,
      args: ["--config", file, "--jetstream", "--store_dir", folder],
      env: environment(program),
      ready: /Server is ready/
    }
  })
}
