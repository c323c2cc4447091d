import { environment, locate, type Package } from "./install.js"
import { host } from "./ports.js"
import { type Server, startServer } from "./server.js"

const nats: Package = {
  program: "nats-server",
  names: { apt: "nats-server", dnf: "nats-server", apk: "nats-server", brew: "nats-server" }
}

/** Starts NATS with JetStream. */
export const startNats = async (): Promise<Server> => {
  const program = await locate(nats)
  return startServer("nats", async ({ port, folder }) => ({
    url: `nats://${host}:${port}`,
    command: program.path,
    args: ["--addr", host, "--port", String(port), "--jetstream", "--store_dir", folder],
    env: environment(program),
    ready: /Server is ready/
  }))
}
