"""A game for verifiers: it pays a tenth for each letter of a reply, and ends when it is the number."""

import verifiers.v1 as vf

__all__ = ["Numbers", "Repeat"]


class Config(vf.EnvConfig):
    player: vf.AgentConfig = vf.AgentConfig()


class Repeat(vf.Env[Config]):
    async def run(self, task, agents):
        letters = 0
        async with agents.player.interaction(task) as game:
            said = await game.turn()
            while not said.terminated:
                letters += len(said.last_reply)
                if said.last_reply == str(task.data.idx):
                    break
                said = await game.turn(f"Heard {said.last_reply}")
        game.trace.record_reward("letters", letters / 10)


class Numbers(vf.Taskset[vf.Task]):
    def load(self):
        return (vf.Task(vf.TaskData(prompt=f"Say {number}")) for number in range(50))
